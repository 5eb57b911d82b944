"""vLLM's own scheduler with scripted answers, since random weights never stop by themselves.

The GPU does all its usual work. Only the sampled token is replaced: by a word, or by the end token
once the answer has as many tokens as the request's `seed`, as on the rig.
"""

# mypy: disable-error-code="import-not-found"

from typing import Any

from transformers import AutoTokenizer
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request

TEXT = " the time of day and night was long in one small town by the sea"
DEFAULT_ANSWER_TOKENS = 120


class Scheduler(AsyncScheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tokenizer = AutoTokenizer.from_pretrained(self.vllm_config.model_config.tokenizer)
        self._words: list[int] = tokenizer.encode(TEXT, add_special_tokens=False)
        self._end: int = tokenizer.eos_token_id

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        params = request.sampling_params
        for index in range(len(new_token_ids)):
            position = request.num_output_tokens + index
            ends = position + 1 >= (params.seed or DEFAULT_ANSWER_TOKENS) and not params.ignore_eos
            new_token_ids[index] = self._end if ends else self._words[position % len(self._words)]
        return super()._update_request_with_output(request, new_token_ids, *args, **kwargs)
