"""Plain callers for the measurements of shared limits."""

import asyncio
import itertools

from kvgate_loadtest.processes import Kvgate
from kvgate_loadtest.soak.cluster import Cluster, key_of
from kvgate_loadtest.words import filler

_numbers = itertools.count()


async def complete(
    cluster: Cluster, proxy: Kvgate, tenant: str, num_prompt_tokens: int, num_output_tokens: int
) -> int:
    """The tokens that the replica says it served; none if the request was refused."""
    prompt = filler(str(next(_numbers)), num_prompt_tokens)
    body = {"prompt": prompt, "max_tokens": num_output_tokens, "min_tokens": num_output_tokens}
    url, headers = f"{proxy.url}/v1/completions", {"x-api-key": key_of(tenant)}
    async with cluster.host.http.post(url, json=body, headers=headers) as reply:
        if reply.status in (429, 503):
            await asyncio.sleep(0.05)
            return 0
        reply.raise_for_status()
        return int((await reply.json())["usage"]["total_tokens"])
