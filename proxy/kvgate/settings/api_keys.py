"""A client's key in the settings: a secret by itself, or one with a name and an end."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, SecretStr, ValidationInfo

from kvgate.settings.secrets import KeyDigest, client_key_digest
from kvgate.settings.values import Name, Section


def _end(value: Any) -> datetime:
    """In UTC. A day ends at the midnight after it."""
    text = str(value).strip()
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return datetime.combine(date.fromisoformat(text) + timedelta(1), time(), UTC)
        if re.match(r"\d{4}-\d\d-\d\d[T ]", text):
            end = datetime.fromisoformat(text)
            return end.astimezone(UTC) if end.tzinfo else end.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    raise ValueError("must be a day such as 2027-03-01, or a time such as 2027-03-01T09:00Z")


class ApiKey(Section):
    """A key that needs neither a name nor an end can be written by itself, as `key` is."""

    key: KeyDigest
    """A secret, or `sha256:HEX`."""

    name: Name | None = None
    """What the request log and `kvgate usage` call it."""

    expires: Annotated[datetime, BeforeValidator(_end)] | None = None
    """The last day on which it works, in UTC, such as `2027-03-01`. Or the time when it stops."""


def _by_itself(value: Any, info: ValidationInfo) -> Any:
    # `env: NAME` is a slip for `env:NAME`, and gets that error.
    if isinstance(value, dict) and value.keys().isdisjoint(("env", "file", "sha256")):
        return value
    return ApiKey.model_construct(key=SecretStr(client_key_digest(value, info)))


ApiKeyOrSecret = Annotated[ApiKey, BeforeValidator(_by_itself)]
