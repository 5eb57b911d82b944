import pytest

from kvgate.counting import open_counter
from tests.counting.tiny import END, TEMPLATES, Tokenize, tiny_backend


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    # Naming the developer role keeps it, so that the stand-in for /tokenize need not convert it.
    template = '{# "developer" #}' + (TEMPLATES / "string.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=tiny_backend(), bos_token="<s>", eos_token=END, chat_template=template
    )


@pytest.fixture(scope="session")
def folder(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def remote(tokenizer):
    return Tokenize(tokenizer)


@pytest.fixture
def start(folder, remote):
    """Opens a counter, and forgets the calls of its start-up."""
    counters = []

    async def start(tokenizer=folder, chat_template=None, window=4000):
        counter = await open_counter(
            model="m",
            tokenizer=tokenizer,
            chat_template=chat_template,
            window=window,
            remote=remote,
        )
        counters.append(counter)
        remote.bodies.clear()
        return counter

    yield start
    for counter in counters:
        counter.close()
