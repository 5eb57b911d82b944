import asyncio

import pytest

from kvgate.outcome import Refusal
from kvgate.tenancy import Size


def reserve(quotas, tenant, prompt=0, output=0, *, wait=0, sequences=1, forced=False, member=""):
    """Starts a reservation, and gives its task."""
    tokens = Size(prompt, output, 0, prompt, output if forced else min(output, 1))
    return asyncio.ensure_future(
        quotas.reserve(
            tenant, tokens, num_sequences=sequences, max_wait_seconds=wait, member=member
        )
    )


async def refused(task):
    with pytest.raises(Refusal) as caught:
        await task
    return caught.value


async def granted(tasks):
    """The grants among some reservations. The rest must have been refused."""
    results = await asyncio.gather(*tasks, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    assert all(isinstance(error, Refusal) for error in errors), errors
    return [result for result in results if result not in errors]


def remaining(quotas, tenant, kind="tokens"):
    return int(quotas.headers(tenant)[f"x-ratelimit-remaining-{kind}"])
