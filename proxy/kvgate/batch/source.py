"""The input file. Only each line's place is kept, and a line is read again when it is needed."""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import xxhash

from kvgate.batch.errors import Stopped, Unusable
from kvgate.batch.lines import BadLine, CustomId, Line, content_of, parse_line

MAX_LINE_BYTES = 64 << 20  # twice what kvgate takes by default

_MAX_SHOWN_CHARS = 100
_SAMPLE_LINES = 100


@dataclass(frozen=True, slots=True)
class Checked:
    """A line that can be sent. `index` is its name in the `Source`."""

    index: int
    digest: int


@dataclass(frozen=True, slots=True)
class Rejected:
    number: int
    custom_id: CustomId | None
    code: str
    message: str
    param: str | None


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise Unusable(f"{path} must be a regular file, since it is read more than once")
            self._file: BinaryIO = path.open("rb")
        except OSError as error:
            raise Unusable(f"cannot read {path}: {error.strerror}") from None
        self.numbers, self.sizes = array("Q"), array("Q")
        self._offsets, self._checksums = array("Q"), array("Q")

    def close(self) -> None:
        self._file.close()

    @property
    def share_read(self) -> float:
        return self._file.tell() / max(os.fstat(self._file.fileno()).st_size, 1)

    def check_format(self) -> None:
        """A file of another kind gets one refusal, and not an error row for each of its lines.

        It is taken for one if neither its first line nor most of the next have a `custom_id`.
        """
        lines = islice(self._raw_lines(), _SAMPLE_LINES)
        if (first := next(lines, None)) is None:  # or a failed export would pass for a finished job
            raise Unusable(f"{self.path} is empty; it needs one request on each line")
        number, _, raw = first
        if (fault := _why_no_request(raw)) is None:
            return
        are_strays = [True, *(_why_no_request(other) is not None for _, _, other in lines)]
        if 2 * sum(are_strays) <= len(are_strays):
            return
        if (text := content_of(raw)).startswith(b"["):
            cause = "It is a JSON array. `jq -c '.[]'` puts each of its requests on a line."
        elif text.startswith(b"{") and text.endswith((b"{", b"[", b",")):
            cause = "Its objects are spread over several lines. `jq -c .` puts each on one."
        else:
            cause = f"Line {number}: {fault}"
        raise Unusable(f"{self.path} does not have one request on each line. {cause}")

    def has_more_lines_than(self, count: int) -> bool:
        return any(islice(self._raw_lines(), count, None))

    def scan(self) -> Iterator[Checked | Rejected]:
        """Each line that is not blank."""
        first_uses: dict[int, int] = {}  # line numbers, by a hash since an id may be long
        for number, offset, raw in self._raw_lines():
            custom_id: CustomId | None
            try:
                line = _parse(raw)
                custom_id = line.custom_id
                found: Checked | Rejected = Checked(len(self.sizes), line.digest())
            except BadLine as bad:
                custom_id = bad.custom_id
                found = Rejected(number, custom_id, bad.code, str(bad), bad.param)
            if custom_id is not None:
                key = xxhash.xxh3_128_intdigest(str(custom_id).encode())
                if (first := first_uses.setdefault(key, number)) != number:
                    # Its row has no `custom_id`, or a reader could take it for the first's result.
                    message = f"Line {first} already has the `custom_id` {shown(custom_id)}."
                    found = Rejected(number, None, "duplicate_custom_id", message, "custom_id")
            if isinstance(found, Checked):
                self.numbers.append(number)
                self.sizes.append(len(raw))
                self._offsets.append(offset)
                self._checksums.append(xxhash.xxh3_64_intdigest(raw))
            yield found

    def read(self, index: int) -> Line:
        try:
            raw = os.pread(self._file.fileno(), self.sizes[index], self._offsets[index])
        except OSError as error:
            raise Stopped(f"cannot read {self.path}: {error.strerror}") from None
        if xxhash.xxh3_64_intdigest(raw) != self._checksums[index]:
            raise Stopped(f"{self.path} was changed while the job ran")
        return parse_line(raw)

    def _raw_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Number, offset and bytes, less blank lines. Of one that is too long, only the start."""
        number = offset = 0
        try:
            self._file.seek(0)
            while raw := self._file.readline(MAX_LINE_BYTES + 1):
                if not offset and b"\0" in raw:  # as in UTF-16, gzip and Parquet
                    raise Unusable(
                        f"{self.path} is not UTF-8 text; save it as UTF-8, uncompressed, "
                        "with one JSON object on each line"
                    )
                number += 1
                if len(raw) > MAX_LINE_BYTES or content_of(raw):
                    yield number, offset, raw
                while raw and not raw.endswith(b"\n"):
                    raw = self._file.readline(1 << 20)
                offset = self._file.tell()
        except OSError as error:
            raise Unusable(f"cannot read {self.path}: {error.strerror}") from None


def _parse(raw: bytes) -> Line:
    if len(raw) > MAX_LINE_BYTES:
        raise BadLine("line_too_long", f"It is over {MAX_LINE_BYTES >> 20} MiB long.")
    return parse_line(raw)


def _why_no_request(raw: bytes) -> str | None:
    """None for a line with a `custom_id`, whatever else is wrong with it."""
    try:
        _parse(raw)
    except BadLine as bad:
        return str(bad) if bad.custom_id is None else None
    return None


def shown(custom_id: CustomId | None) -> str:
    return repr(custom_id)[:_MAX_SHOWN_CHARS]
