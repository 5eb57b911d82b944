"""A workload's lengths and prefix sharing, as planned: without the chat template's tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvgate_loadtest.workloads.model import Conversation, Span


@dataclass(frozen=True, slots=True)
class Spread:
    median: int
    p95: int
    longest: int


@dataclass(frozen=True, slots=True)
class Shape:
    prompt_tokens: Spread
    answer_tokens: Spread
    longest_request_tokens: int  # prompt and answer
    shared_share: float  # of prompt tokens: what a cache without bound could serve


def shape_of(conversations: Iterable[Conversation]) -> Shape:
    prompts, answers = [], []
    seen: set[int] = set()
    num_shared_tokens = 0
    for prompt, answer in _requests(conversations):
        key = 0
        for span in prompt:
            key = hash((key, span))
            num_shared_tokens += span.num_tokens if key in seen else 0
            seen.add(key)
        seen.add(hash((key, answer)))
        prompts.append(sum(span.num_tokens for span in prompt))
        answers.append(answer.num_tokens)
    return Shape(
        prompt_tokens=_spread(prompts),
        answer_tokens=_spread(answers),
        longest_request_tokens=max(map(sum, zip(prompts, answers, strict=True))),
        shared_share=round(num_shared_tokens / sum(prompts), 3),
    )


def _requests(conversations: Iterable[Conversation]) -> Iterator[tuple[list[Span], Span]]:
    """Each request's whole prompt, and its answer."""
    for conversation in conversations:
        history = [conversation.system] if conversation.system else []
        for turn in conversation.turns:
            prompt, answer = (
                [*history * turn.resends_history, *turn.spans],
                Span(-1, turn.num_output_tokens),
            )
            yield prompt, answer
            history = [*prompt, answer]


def _spread(values: list[int]) -> Spread:
    ordered = sorted(values)
    return Spread(ordered[len(ordered) // 2], ordered[len(ordered) * 95 // 100], ordered[-1])
