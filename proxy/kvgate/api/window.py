"""Fits a request's output limit to the model's window and the tenant's cap."""

from dataclasses import dataclass

from kvgate.api.demand import Demand
from kvgate.api.routes import Api
from kvgate.outcome import Outcome, Refusal

_COMPLETIONS_DEFAULT_TOKENS = 16


@dataclass(slots=True)
class OutputLimit:
    max_tokens: int  # the most that one sequence can produce
    lowered: bool = False  # we lowered or supplied it, so vLLM and the client must be told
    lifted: bool = False  # vLLM found less room than our limit, so it is sent none


def check_window(
    demand: Demand,
    *,
    longest_prompt_tokens: int,
    exact: bool,
    window: int,
    clamp: bool,
    max_output_tokens: int | None,
    is_partial: bool = False,
) -> OutputLimit:
    """`is_partial` says that counting stopped early, since the prompt was far too long."""
    room = window - longest_prompt_tokens
    generates = demand.api.generates
    if exact and room < (1 if generates else 0):
        raise _prompt_too_long(demand, longest_prompt_tokens, window, is_partial)
    if not generates:
        return OutputLimit(0)

    asked = demand.max_tokens
    implied = _COMPLETIONS_DEFAULT_TOKENS if demand.api is Api.COMPLETIONS else None
    wanted = asked or implied
    capped = max_output_tokens is not None and (wanted is None or wanted > max_output_tokens)
    limit = (max_output_tokens if capped else wanted) or window

    if not exact:
        # An estimate must neither refuse nor shorten an answer. vLLM fits the limit to the true
        # prompt, provided that the limit alone is within the window.
        if capped or (clamp and asked is not None and asked >= window):
            return OutputLimit(min(limit, window - 1), lowered=True)
        return OutputLimit(max(1, min(limit, room)))
    if limit <= room or asked is None:
        return OutputLimit(min(limit, room), lowered=capped)
    if clamp:
        return OutputLimit(room, lowered=True)
    raise _limit_too_high(demand, longest_prompt_tokens, limit, window)


# Clients recognise an overflow, and then compact their history, by the opening words.


def _prompt_too_long(demand: Demand, prompt: int, window: int, is_partial: bool) -> Refusal:
    if demand.api.wire.is_anthropic:
        return _overflow(demand, f"prompt is too long: {prompt} tokens > {window - 1} maximum")
    if demand.max_tokens is None or is_partial:
        need = f"The prompt has {'at least ' * is_partial}{prompt} tokens."
    else:
        need = _need(prompt, demand.max_tokens)
    advice = "Shorten the prompt" + (": no output fits." if demand.api.generates else ".")
    return _overflow(demand, f"{_opening(window)} {need} {advice}")


def _limit_too_high(demand: Demand, prompt: int, limit: int, window: int) -> Refusal:
    name = next(name for name in demand.api.wire.limit_fields if name in demand.body)
    advice = f"Shorten the prompt, or set `{name}` to at most {window - prompt}."
    if demand.api.wire.is_anthropic:
        opening = "input length and `max_tokens` exceed context limit:"
        return _overflow(demand, f"{opening} {prompt} + {limit} > {window}. {advice}")
    return _overflow(demand, f"{_opening(window)} {_need(prompt, limit)} {advice}")


def _opening(window: int) -> str:
    return f"This model's maximum context length is {window} tokens."


def _need(prompt: int, output: int) -> str:
    return f"The request needs {prompt + output} ({prompt} prompt, {output} output)."


def _overflow(demand: Demand, message: str) -> Refusal:
    return Refusal(Outcome.CONTEXT_LENGTH_EXCEEDED, message, param=demand.api.wire.prompt_field)
