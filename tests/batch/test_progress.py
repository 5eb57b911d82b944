import io
import itertools

from kvgate.admission import Usage
from kvgate.batch import job
from kvgate.batch.progress import Progress
from tests.batch.helpers import lines


class Terminal(io.StringIO):
    def isatty(self):
        return True


def work(stream, num_seconds):
    """A job of 10,000 lines that does one each second."""
    progress = Progress(stream)
    progress.num_lines = 10_000
    progress.begin(10_000, 10_000 * 500, now=0)
    for now in range(1, num_seconds + 1):
        progress.succeeded(Usage(100, 5, 90))
        progress.worked_off(500)
        progress.tick(7, None, now)
    progress.sum_up(num_seconds)
    return stream


def test_a_log_gets_plain_lines_that_thin_out_to_one_a_minute():
    said = work(io.StringIO(), 604).getvalue().splitlines()
    assert said[0] == "2 of 10,000 (0%), 7 in flight, about 2 h 47 min left"
    assert said[14:] == [
        "604 of 10,000 (6%), 7 in flight, about 2 h 37 min left",
        "604 of 10,000 succeeded, 9,396 still to run.",
        "This run took 10 min, for 60,400 prompt tokens (90% cached) and 3,020 output tokens.",
    ]


def test_a_terminal_gets_one_line_that_is_redrawn_and_never_wraps(monkeypatch):
    monkeypatch.setenv("COLUMNS", "21")
    shown = work(Terminal(), 3).getvalue().split("\r\x1b[K")
    assert shown[1:4] == [f"{count} of 10,000 (0%), 7 " for count in (1, 2, 3)]


async def test_slow_reading_shows_each_of_its_stages(files, stub, monkeypatch):
    files.write(lines(2))
    await files.run(stub.url)
    files.write(lines(4))
    monkeypatch.setattr(job, "monotonic", itertools.count(0, 100).__next__)
    await files.run(stub.url)
    assert f"Reading {files.out}: 2 rows\n" in files.said
    assert f"Reading {files.input}: 3 lines (75%)\n" in files.said
    assert "Ordering by shared prefix: 2 comparisons\n" in files.said


def test_a_closed_pipe_does_not_end_the_job():
    class Closed(io.StringIO):
        def flush(self):
            raise BrokenPipeError

    assert "3 of 10,000 succeeded" in work(Closed(), 3).getvalue()
