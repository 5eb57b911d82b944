"""A small tokenizer that needs no download, and a stand-in for vLLM's /tokenize."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from kvgate.outcome import Outcome, Refusal

TEMPLATES = Path(__file__).parents[1] / "contract" / "templates"
START, END = "<|im_start|>", "<|im_end|>"
CORPUS = ["the user asks what the weather is like, and the assistant says: hello world\n\n"] * 3


def tiny_backend(**marker_options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    markers = [AddedToken(text, normalized=False, **marker_options) for text in (START, END)]
    backend.add_special_tokens([*markers, "<s>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return backend


class Tokenize:
    """Right for plain chats and texts, which it gives to transformers as they are."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.bodies = []
        self.is_missing = False
        self.adds_token = lambda body: False

    async def __call__(self, body):
        self.bodies.append(body)
        if self.is_missing:
            raise Refusal(Outcome.UPSTREAM_UNAVAILABLE, "No such route.")
        return self.ids(body) + [7] * self.adds_token(body)

    def ids(self, body):
        text = body.get("prompt")
        if text is None:
            messages = [{**message, "content": flat(message)} for message in body["messages"]]
            try:
                text = self.tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=body.get("add_generation_prompt", True),
                    continue_final_message=body.get("continue_final_message", False),
                    documents=body.get("documents"),
                )
            except Exception as error:
                raise Refusal(Outcome.INVALID_REQUEST, str(error)) from error
        return self.tokenizer.encode(text, add_special_tokens=body.get("add_special_tokens", False))


def flat(message):
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["text"])
