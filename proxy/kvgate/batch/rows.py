"""One row of the output: `id`, `custom_id`, `response` and `error`."""

import re
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from kvgate.batch.endings import is_cut_off
from kvgate.batch.lines import CustomId

# The digit is the format's version. A release that changes `Line.digest` must change it too.
_ID = "batch_req_v1_{:032x}"
_ID_PATTERN = re.compile(r"batch_req_v1_([0-9a-f]{32})")


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: Raw


class Error(msgspec.Struct):
    """As `BatchError` in OpenAI's SDK."""

    code: str
    message: str
    param: str | None
    line: int


class _Row(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    response: Response | None
    error: Error | None


@dataclass(frozen=True, slots=True)
class StoredRow:
    digest: int
    custom_id: CustomId | None
    failed: bool


_DECODER = msgspec.json.Decoder(_Row)


def dump_row(
    digest: int, custom_id: CustomId | None, response: Response | None, error: Error | None
) -> bytes:
    """A line that could not be sent has its number in place of a digest."""
    row = msgspec.json.encode(_Row(_ID.format(digest), custom_id, response, error))
    # A reply is copied as it came. In JSON a line break can only be spacing.
    return row.replace(b"\n", b"").replace(b"\r", b"") + b"\n"


def load_row(text: bytes) -> StoredRow | None:
    """None if it is not a whole row of ours."""
    try:
        row = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    if not (found := _ID_PATTERN.fullmatch(row.id)):
        return None
    # Release 0.1.0 wrote some answers that vLLM had cut off as if they had succeeded.
    failed = row.error is not None or (row.response is not None and is_cut_off(row.response.body))
    return StoredRow(int(found[1], 16), row.custom_id, failed)


def is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (ValueError, RecursionError):
        return False
    return True
