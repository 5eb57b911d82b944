import json
import threading
from datetime import UTC, datetime

from kvgate.telemetry import Record, RequestLog

TIME = datetime(2030, 1, 2, tzinfo=UTC)


def test_closing_writes_every_line_in_order():
    written = []
    log = RequestLog(written.append)
    for number in range(100):
        log.add(Record(TIME, str(number), tenant="line\nbreak"))
    log.close()
    lines = [json.loads(line) for line in b"".join(written).splitlines()]
    assert [line["request_id"] for line in lines] == [str(number) for number in range(100)]
    assert lines[0]["time"] == "2030-01-02T00:00:00Z"


def test_a_stalled_reader_costs_lines_and_blocks_nothing():
    stalled, resumed = threading.Event(), threading.Event()
    log = RequestLog(lambda data: (stalled.set(), resumed.wait()), max_backlog=10)
    log.add(Record(TIME, "first"))
    stalled.wait()
    for _ in range(25):
        log.add(Record(TIME, "more"))
    resumed.set()
    log.close()
    assert log.num_dropped == 15


def test_a_closed_pipe_is_counted():
    def write(data):
        raise BrokenPipeError

    log = RequestLog(write)
    log.add(Record(TIME, "lost"))
    log.close()
    assert log.num_dropped == 1
