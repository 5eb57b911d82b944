"""Reads a medium's size from its header, and decodes only the bytes that this takes."""

import binascii
import contextlib
import io
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, cast

import imagesize  # type: ignore[import-untyped]
from tinytag import TinyTag

# An honest header takes far less. These bound the work that a forged one can cause.
_MAX_READS = 256
_MAX_READ_BYTES = 1 << 20
# JPEG, PNG, GIF, WebP and BMP. The library's readers of HEIF and SVG can be made to swell.
_IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF", b"BM")
_MAX_DIMENSION = 1 << 24


class Size(NamedTuple):
    """A dimension that a medium does not have is 1."""

    length: float = 1  # in seconds, frames or bytes
    width: int = 1
    height: int = 1


def read_size(kind: str, text: str, start: int) -> tuple[str, Size]:
    """The size of the medium in `text[start:]`, and its unit: bytes, if the header does not say."""
    # The libraries raise errors of many types for a broken file, which is for vLLM to refuse.
    with contextlib.suppress(Exception):
        unit, size = _read(kind, text, start)
        if all(0 < each < _MAX_DIMENSION for each in size):
            return unit, size
    return "bytes", Size(max(1, (len(text) - start) * 3 // 4))


def _read(kind: str, text: str, start: int) -> tuple[str, Size]:
    if kind == "video" and text[:15].lower() == "data:video/jpeg":  # frames, with commas between
        first = _Base64File(text, start, text.find(",", start) % (len(text) + 1))
        return "frames", Size(text.count(",", start) + 1, *_image_size(cast(BinaryIO, first)))
    file = cast(BinaryIO, _Base64File(text, start, len(text)))
    if kind == "image":
        return "pixels", Size(1, *_image_size(file))
    if kind == "video":
        return "seconds", _mp4_size(file)
    return "seconds", Size(TinyTag.get(file_obj=file, tags=False).duration or 0)


def _image_size(file: BinaryIO) -> tuple[int, int]:
    if not file.read(4).startswith(_IMAGE_SIGNATURES):
        return 0, 0
    file.seek(0)
    width, height = imagesize.get(file)
    return width, height


def _mp4_size(file: BinaryIO) -> Size:
    """No small library gives a video's width and height, with which each track's header ends."""
    seconds = TinyTag.get(file_obj=file, tags=False).duration or 0
    tracks = []
    for end in _box_ends(file, 0, file.seek(0, io.SEEK_END), (b"moov", b"trak", b"tkhd")):
        file.seek(end - 8)
        tracks.append(struct.unpack(">H2xH2x", file.read(8)))
    return Size(seconds, *max(tracks))


def _box_ends(file: BinaryIO, start: int, end: int, names: tuple[bytes, ...]) -> Iterator[int]:
    """Where each box ends that is reached through boxes of these names."""
    while start + 16 <= end:
        file.seek(start)
        size, name, long_size = struct.unpack(">I4sQ", file.read(16))
        inner = start + (16 if size == 1 else 8)
        start = {0: end, 1: start + long_size}.get(size, start + size)
        if name == names[0]:
            yield from _box_ends(file, inner, start, names[1:]) if names[1:] else [start]


class _Base64File:
    """A file whose bytes are `text[start:end]` in base64."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self._text, self._start, self._end = text, start, end
        self._size = (end - start) // 4 * 3 - text.count("=", end - 2, end)
        self._position = self._num_reads = self._num_read_bytes = 0

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        self._num_reads += 1
        self._num_read_bytes += size
        if self._num_reads > _MAX_READS or self._num_read_bytes > _MAX_READ_BYTES:
            raise OSError("the header is too long")
        group, skipped = divmod(self._position, 3)
        first = self._start + 4 * group
        last = min(self._end, first + (skipped + size + 2) // 3 * 4)
        self._position += size
        return binascii.a2b_base64(self._text[first:last])[skipped : skipped + size]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position
