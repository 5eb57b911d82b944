"""The output file. One process holds it, and a kill at any moment leaves it fit to resume.

A row is appended with one write, so only the last can be torn. Rows are taken out by writing a
copy without them, which then takes the file's name.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from kvgate.batch.errors import Stopped, Unusable
from kvgate.batch.lines import CustomId, content_of
from kvgate.batch.rows import is_json, load_row


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.num_failed_before = 0
        self._unwanted: set[int] = set()  # line numbers
        self._whole_bytes = 0  # up to a torn row
        try:
            if path.exists() and not path.is_file():
                raise Unusable(f"--out must be a regular file, to resume from; {path} is not")
            self._file = _open_alone(path)
        except BlockingIOError:
            raise Unusable(f"another kvgate batch is writing {path}") from None
        except OSError as error:
            raise Unusable(f"cannot write {path}: {error.strerror}") from None

    def close(self) -> None:
        # Closing alone would leave the lock held until a `sync` in another thread had ended.
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def successes(self, on_row: Callable[[int], None]) -> dict[int, int]:
        """The line number of each successful row, by its digest. Changes nothing in the file."""
        found: dict[int, int] = {}
        for number, raw in self._lines():
            on_row(number)
            text = content_of(raw)
            if row := load_row(text):
                self.num_failed_before += row.failed
                if row.failed or found.setdefault(row.digest, number) != number:
                    self._unwanted.add(number)
            elif _is_torn(raw):
                break
            elif text:
                raise Unusable(
                    f"{self.path}, line {number}: this is not a row that kvgate batch wrote. "
                    "Give another --out, or delete that line."
                )
            self._whole_bytes += len(raw)
        return found

    def custom_id_at(self, wanted: int) -> CustomId | None:
        rows = (load_row(content_of(raw)) for number, raw in self._lines() if number == wanted)
        return row.custom_id if (row := next(rows, None)) else None

    def keep_only_successes(self) -> None:
        """Call it after `successes`, and before the first `append`."""
        with self._writing():
            size, descriptor = self._whole_bytes, self._file.fileno()
            if os.fstat(descriptor).st_size > size:
                self._file.truncate(size)
            if size and os.pread(descriptor, 1, size - 1) != b"\n":
                self._file.write(b"\n")
            if self._unwanted:
                self._rewrite()

    def append(self, row: bytes) -> None:
        with self._writing():
            size = self._file.seek(0, os.SEEK_END)
            try:
                _write_all(self._file, row)
            except OSError:
                self._file.truncate(size)
                raise

    def sync(self) -> None:
        """Makes the rows so far outlast a loss of power too."""
        with self._writing():
            os.fsync(self._file.fileno())
            if not _is_at(self._file, self.path):
                raise Stopped(f"{self.path} was moved, deleted or replaced while the job ran")

    def _rewrite(self) -> None:
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.kvgate-copy")
        draft.unlink(missing_ok=True)  # left by a kill
        copy = _open_alone(draft)  # so that the lock is held when it takes the name
        try:
            shutil.copymode(target, draft)
            for number, raw in self._lines():
                if number not in self._unwanted:
                    _write_all(copy, raw)
            os.fsync(copy.fileno())
            draft.replace(target)
            self._file, copy = copy, self._file
        finally:
            draft.unlink(missing_ok=True)
            copy.close()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from enumerate(reader, start=1)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Stopped(f"cannot write {self.path}: {error.strerror}") from None


def _open_alone(path: Path) -> FileIO:
    """The lock ends with the process, so a kill leaves none behind."""
    file = FileIO(path, "a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_at(file, path):  # its holder has just put a copy in its place
            raise BlockingIOError
    except OSError:
        file.close()
        raise
    return file


def _is_at(file: FileIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _is_torn(raw: bytes) -> bool:
    """The start of a row, or the zeros that a loss of power can leave at a file's end."""
    return not raw.endswith(b"\n") and raw.startswith((b"{", b"\0")) and not is_json(raw)


def _write_all(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:  # a disk that fills takes a part first, and fails at the next write
        rest = rest[file.write(rest) :]
