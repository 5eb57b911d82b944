"""Keys that a released format had and this release does not. Files that have them still open."""

import logging
from typing import Any

from kvgate.settings.model import Settings
from kvgate.settings.values import Bytes, Section

log = logging.getLogger(__name__)


class _OldQueue(Section):
    max_bytes: Bytes = 0


class _OldKeys(Section):
    queue: _OldQueue = _OldQueue()


def validated(data: dict[str, Any], context: dict[str, Any]) -> Settings:
    """`queue.max_bytes` raised the memory budget to twice its value, since a tenant gets half."""
    queue = data.get("queue")
    if not isinstance(queue, dict) or "max_bytes" not in queue:
        return Settings.model_validate(data, context=context)
    queue = dict(queue)
    old = _OldKeys.model_validate({"queue": {"max_bytes": queue.pop("max_bytes")}})
    settings = Settings.model_validate(data | {"queue": queue}, context=context)
    wanted_bytes = 2 * old.queue.max_bytes
    if settings.limits.max_memory_bytes or wanted_bytes <= settings.max_memory_bytes:
        log.warning("queue.max_bytes has no effect, since limits.max_memory_bytes is the bound.")
        return settings
    log.warning("Replace queue.max_bytes with limits.max_memory_bytes: %d.", wanted_bytes)
    limits = settings.limits.model_copy(update={"max_memory_bytes": wanted_bytes})
    return settings.model_copy(update={"limits": limits})
