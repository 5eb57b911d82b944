"""Runs a simulated vLLM on loopback until SIGINT or SIGTERM."""

import argparse
import asyncio
import signal

import uvloop

from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.layout import LAYOUTS, parse_layout
from kvgate_loadtest.sim.server import DEFAULT_MODEL, SimulatedVllm

_SIZES = {
    "num_blocks": "KV blocks, one of them null",
    "block_size": "tokens in a block",
    "max_num_seqs": "sequences that may run at once",
    "max_num_batched_tokens": "tokens in one step",
    "max_model_len": "the context window",
    "speed": "how many times faster than the cost model to run",
    "num_speculative_tokens": "draft tokens in each decode step",
    "long_prefill_token_threshold": "one prompt's tokens in a step that it shares; 0 for any",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m kvgate_loadtest.sim",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the served name")
    parser.add_argument("--api-key", help="required on /v1 routes if given")
    for name, text in _SIZES.items():
        default = getattr(EngineConfig(), name)
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(default), default=default, help=text)
    parser.add_argument(
        "--prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="reuse blocks"
    )
    parser.add_argument(
        "--layout", default="dense", help=f"{', '.join(LAYOUTS)} or LAYERS,PERIOD,WINDOW"
    )
    return parser


async def _serve(server: SimulatedVllm) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server:
        print(f"A simulated vLLM serves `{server.model}` at {server.url}", flush=True)
        await stop.wait()


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    serving = {name: options.pop(name) for name in ("port", "model", "api_key")}
    try:
        options["layout"] = parse_layout(options["layout"])
        uvloop.run(_serve(SimulatedVllm(EngineConfig(**options), **serving)))
    except (ValueError, OverflowError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
