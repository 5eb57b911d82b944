"""Steps vLLM's own scheduler through a few requests, and prints the blocks in use after each step.

The simulator's tests replay the result. docs/development.md has the command.
"""

# mypy: disable-error-code="import-not-found"

import json
import os
import random
import sys
from typing import Any

# When each request is added (the step), its prompt's pieces as (id, tokens), and its answer.
REQUESTS = [
    (0, [(1, 5000), (2, 40)], 700),
    (0, [(3, 300)], 1500),
    (30, [(1, 5000), (4, 60)], 200),
    (60, [(1, 5000), (5, 50)], 600),
    (90, [(6, 9000)], 100),
    (300, [(6, 9000), (7, 700)], 300),
    (400, [(8, 2500)], 900),
    *((500, [(number, 1500)], 1200) for number in range(10, 30)),
]


def record(flags: dict[str, Any]) -> dict[str, Any]:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "RIG_SPEED": "1e6"}
    from vllm import EngineArgs, LLMEngine, SamplingParams

    arguments = EngineArgs(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        load_format="dummy",
        enforce_eager=True,
        hf_overrides={"max_position_embeddings": 16384},
        max_model_len=16384,
        max_num_seqs=256,
        max_num_batched_tokens=2048,
        block_size=flags["block_size"],
        num_gpu_blocks_override=flags["num_blocks"],
        enable_prefix_caching=flags["prefix_caching"],
    )
    engine = LLMEngine.from_engine_args(arguments)
    pool = engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    used: list[int] = []
    cached_tokens: dict[int, int] = {}
    while len(used) <= REQUESTS[-1][0] or engine.has_unfinished_requests():
        for number, (step, pieces, answer) in enumerate(REQUESTS):
            if step == len(used):
                ids = [t for i, n in pieces for t in random.Random(i).choices(range(9, 999), k=n)]
                params = SamplingParams(max_tokens=answer, ignore_eos=True)
                engine.add_request(str(number), {"prompt_token_ids": ids}, params)
        for output in engine.step():
            cached_tokens.setdefault(int(output.request_id), output.num_cached_tokens)
        used.append(flags["num_blocks"] - 1 - pool.get_num_free_blocks())
    return {
        "layout": os.environ["RIG_LAYOUT"],
        "flags": flags,
        "requests": REQUESTS,
        "cached_tokens": [cached_tokens[number] for number in range(len(REQUESTS))],
        "used_blocks_every_20_steps": used[::20],
    }


if __name__ == "__main__":
    print(json.dumps(record(json.loads(sys.argv[1])), separators=(",", ":")))
