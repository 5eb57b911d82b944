import json

import pytest

from kvgate_loadtest.harness import Setup, simulate
from kvgate_loadtest.harness.engines import H100
from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.workloads import from_recording


def row(name, runs, **changes):
    size = 64 * sum(count for _, count in runs) + 5
    fields = {"session": name, "sub_agent": None, "in": size, "out": 20, "think_time": 300.0}
    return json.dumps({**fields, "hash_runs": runs, **changes})


ROWS = [
    row("a", [[1, 300]], think_time=None),
    row("a", [[900, 50]], sub_agent="helper"),
    row("a", [[1, 290], [400, 30]]),
    row("b", [[7, 300]]),
]


def read(tmp_path, content, count=2):
    path = tmp_path / "recording.jsonl"
    path.write_bytes(content.encode())
    return from_recording(path, count=count)


def test_turns_share_their_recorded_blocks_and_conversations_only_their_start(tmp_path):
    conversations = read(tmp_path, "\n".join(ROWS))
    turns = max((each.turns for each in conversations), key=len)
    assert [turn.pause_seconds for turn in turns] == [60, 0]
    results = simulate(conversations, Setup(H100, tenants=None)).results
    assert sorted(result.cached_tokens // 64 for result in results) == [0, 187, 290]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, "\ufeff" + "\r\n\r\n".join(ROWS)) == read(tmp_path, "\n".join(ROWS))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (row("c", [[1, 3]], out="many"), "line 5: `out` must be a number"),
        (row("c", [[1, 3]], hash_runs=[[1, 10**12]]), "make 3 whole blocks"),
        (row("c", [[1, 3]], hash_runs=[1, 3]), "list of \\[first id, count\\]"),
        (row(None, [[1, 3]]), "`session` must be text"),
        ("", "3 conversations are wanted, and it has 2"),
    ],
)
def test_a_bad_recording_is_named_with_the_cause(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "\n".join([*ROWS, line]), count=3)
