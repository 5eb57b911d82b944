"""Whether a store can do all that kvgate asks of it, and if not, why."""

import contextlib
import os
import re
from importlib.resources import files

from redis import exceptions
from redis.asyncio import Redis

from kvgate.settings import StoreSettings
from kvgate.tenancy.store import KEY_VERSION, connect
from kvgate.tenancy.usage.totals import UsageError
from kvgate.timeouts import awake_timeout

_CHECK_SECONDS = 2.0

_SHARDS = "it is a cluster of several shards. Use one server, or a cluster of one shard"
# What an operator has to mend, by the words of the error. Anything else may pass by itself.
_LASTING_CAUSES = {
    "WRONGPASS|invalid (username-)?password|authenticat|without any password": (
        "it refuses the user or password. Give the right ones in store.url"
    ),
    "NOPERM|no permissions|can't run this command|can't access|ACL failure": (
        "its ACL is too narrow. Allow +@connection +@read +@write +@scripting +time on {keys}"
    ),
    "read only (replica|slave)": "it is a read-only replica. Name the primary in store.url",
    "non local key": _SHARDS,
    "DB index|SELECT is not allowed": "it has no such database. Leave the number out of store.url",
    "unknown (redis |valkey )?command": "it lacks a command. Use Redis 6.2 or newer, or Valkey",
    "Protocol Error": "what answers there is not Redis or Valkey. Check the port in store.url",
}


async def check_store(settings: StoreSettings) -> None:
    """Raises a `UsageError` that names the cause. Changes nothing in the store."""
    prefix = f"{settings.key_prefix}:{KEY_VERSION}"
    try:
        async with awake_timeout(_CHECK_SECONDS), connect(settings) as redis:
            await _check_kind(redis, prefix)
            script = files("kvgate.tenancy.usage").joinpath("store_check.lua").read_text()
            failure = await redis.evalsha(await redis.script_load(script), 0, prefix)
            if failure:
                raise exceptions.ResponseError(": ".join(map(os.fsdecode, failure)))
            await redis.scan(count=1)
    except UsageError:
        raise
    # Anything may answer at that address, and the URL may have any options.
    except Exception as error:
        said = str(error).rstrip(".") or "no answer in time"
        for words, cause in _LASTING_CAUSES.items():
            if re.search(words, said, re.IGNORECASE):
                raise _lasting(f"{cause.format(keys=f'~{prefix}:*')} ({said})") from error
        raise UsageError(f"Usage cannot be saved in the store: {said}") from error


async def _check_kind(redis: Redis, prefix: str) -> None:
    """An ACL may forbid these questions. The trial then finds the fault, in plainer words."""
    with contextlib.suppress(exceptions.ResponseError):
        server = await redis.info("server")
        mode = server.get("redis_mode") or server.get("server_mode")
        if mode == "sentinel":
            raise _lasting("it is a Sentinel, which holds no data. Name the primary in store.url")
        # With a hash tag in their prefix, all of our keys are on one shard.
        if mode == "cluster" and not re.search(r"\{.+\}", prefix):
            cluster = await redis.execute_command("CLUSTER INFO")  # type: ignore[no-untyped-call]
            if int(cluster["cluster_size"]) > 1:
                raise _lasting(_SHARDS)


def _lasting(cause: str) -> UsageError:
    return UsageError(f"Usage cannot be saved in the store: {cause}", may_pass=False)
