"""One JSON line for each request, on stdout."""

import sys

import orjson

from kvgate.telemetry.lines import LineWriter, write_all
from kvgate.telemetry.record import Record


def write_stdout(data: bytes) -> None:
    write_all(sys.stdout.fileno(), data)


class RequestLog(LineWriter):
    def add(self, record: Record) -> None:
        # A copy, since orjson leaves several kilobytes of spare room in what it returns.
        self.add_line(orjson.dumps(record, option=orjson.OPT_UTC_Z) + b"\n")
