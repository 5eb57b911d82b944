import json
import random
import re

import pytest

from kvgate_loadtest.jsonl import InputError
from kvgate_loadtest.workloads import Sizes, Span, Turn, from_trace, shape_of

ROWS = [
    {"timestamp": 5000, "input_length": 600, "output_length": 41, "hash_ids": [0, 1]},
    {"timestamp": 8000, "input_length": 1536, "output_length": 0, "hash_ids": [0, 2, 3]},
]
TRACE = "".join(json.dumps(row) + "\n" for row in ROWS)
AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.7500000,1200,44
2023-11-17 00:00:01.0000000,30,7
2023-11-17 00:00:09.2500000,500,100
"""
AZURE_2024 = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-05-12 00:00:00.750000+00:00,1200,44
2024-05-12 00:00:02+00:00,30,7
2024-05-12 02:00:10.250000+02:00,500,100
"""
BURSTGPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,1200,44,1244,Conversation log
6.25,GPT-4,30,7,37,API log
14.5,ChatGPT,500,100,600,API log
"""
BURSTGPT_3 = """\
Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type
19440005.0,a-b,43,ChatGPT,1200,44,1244,Conversation log
19440006.25,,2,GPT-4,30,7,37,API log
19440014.5,,8,ChatGPT,500,100,600,API log
"""
REQUESTS = [(0, 1200, 44), (1.25, 30, 7), (9.5, 500, 100)]  # seconds, prompt, answer
BAILIAN_KEYS = {"chat_id": 1, "parent_chat_id": -1, "type": "text", "turn": 1}


def jsonl(requests, block_tokens=512, **more):
    rows = (
        {"timestamp": time, "input_length": prompt, "output_length": answer}
        | {"hash_ids": [*range(-(-prompt // block_tokens))], **more}
        for time, prompt, answer in requests
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def requests(replay):
    turns = ((chat.start_seconds, chat.turns[0]) for chat in replay)
    return [(at, sum(s.num_tokens for s in t.spans), t.num_output_tokens) for at, t in turns]


def trace(tmp_path, content, **options):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return from_trace(path, **options)


def test_a_trace_keeps_its_lengths_its_sharing_and_its_pace(tmp_path):
    first, second = trace(tmp_path, TRACE)
    assert first.turns == (Turn((Span(0, 512), Span(1, 88)), 41, 4096),)
    assert second.turns[0].spans[0] == Span(0, 512)
    assert (first.start_seconds, second.start_seconds) == (0, 3)


def test_a_trace_can_be_scaled_rounded_and_cut(tmp_path):
    sizes = Sizes(load=3, prompt=1 / 8, answer=1 / 2)
    first, second = trace(tmp_path, TRACE, sizes=sizes, whole_blocks=True)
    assert first.turns == (Turn((Span(0, 64), Span(1, 64)), 20, 4096),)
    assert second.start_seconds == 1
    assert len(trace(tmp_path, TRACE, max_prompt_tokens=600)) == 1
    assert len(trace(tmp_path, TRACE + "never read", max_rows=2)) == 2


@pytest.mark.parametrize(
    "content",
    [
        TRACE.encode("utf-8-sig"),
        TRACE.encode("utf-16"),
        TRACE.replace("\n", "\r\n"),
        TRACE.replace("\n", "\n \n").strip(),
        TRACE.replace("600", "600.0").replace("3]", "3.0]").replace("{", '{"note": 1, '),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "floats and other keys"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert trace(tmp_path, content) == trace(tmp_path, TRACE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("8000,", "8000", "one JSON object on each line"),
        ("8000", "NaN", "`timestamp` must be a number"),
        ("8000", '"8000"', '`timestamp` must be a number, 0 or more, not "8000"'),
        ("1536", "true", "`input_length` must be a number"),
        ("1536", "1535.5", "whole number"),
        ("1536", "0", "at least 1"),
        ("1536", "48", "another block size"),
        ('"output_length": 0, ', "", "`output_length` is missing"),
        ("[0, 2, 3]", '[0, "2", 3]', "list of integers"),
        ("[0, 2, 3]", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, old, new, words):
    with pytest.raises(InputError, match=rf"trace\.jsonl, line 2: .*{words}"):
        trace(tmp_path, TRACE.replace(old, new))


def test_an_empty_binary_or_missing_trace_is_named(tmp_path):
    with pytest.raises(InputError, match="no rows"):
        trace(tmp_path, "\n")
    with pytest.raises(InputError, match="line 1: this is not UTF-8"):
        trace(tmp_path, b"\x1f\x8b\x08\x01\xff")
    with pytest.raises(InputError, match="No such file"):
        from_trace(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "name", "unit"),
    [
        (AZURE, "Azure", "dates"),
        (AZURE_2024, "Azure", "dates"),
        (BURSTGPT, "BurstGPT", "seconds"),
        (BURSTGPT_3, "BurstGPT", "seconds"),
        (jsonl(REQUESTS, 16, **BAILIAN_KEYS), "Qwen-Bailian", "seconds"),
        (jsonl([(t * 1000, p, a) for t, p, a in REQUESTS]), "Mooncake", "milliseconds"),
    ],
    ids=["azure 2023", "azure 2024", "burstgpt", "burstgpt 3", "bailian", "mooncake"],
)
def test_each_format_keeps_its_pace_and_says_how_it_was_read(tmp_path, content, name, unit):
    replay = trace(tmp_path, content)
    assert requests(replay) == REQUESTS
    assert replay.notes == [
        f"The trace is in {name}'s format, with times read as {unit}: 3 requests over 9.5 s."
    ]
    assert replay.shape() == shape_of(replay)


def test_prompts_of_a_csv_share_nothing_and_are_scaled(tmp_path):
    replay = trace(tmp_path, AZURE, sizes=Sizes(load=2, prompt=0.1, answer=2))
    assert requests(replay) == [(0, 120, 88), (0.625, 3, 14), (4.75, 50, 200)]
    assert len({chat.turns[0].spans[0].id for chat in replay}) == 3


def test_the_shape_of_a_trace_is_that_of_its_requests(tmp_path):
    draw = random.Random(1)
    rows = [
        {"timestamp": index * 10, "input_length": size, "output_length": draw.randrange(50)}
        | {"hash_ids": draw.choices([-1, 7, 2**63 + 5], k=-(-size // 512))}
        for index, size in enumerate(draw.choices([5, 512, 600, 1500, 2048], k=200))
    ]
    replay = trace(tmp_path, "\n".join(map(json.dumps, rows)), sizes=Sizes(prompt=0.3))
    assert replay.shape() == shape_of(replay)
    assert 0.5 < replay.shape().shared_share < 1


def test_seconds_under_mooncakes_keys_alone_are_not_taken_for_milliseconds(tmp_path):
    content = jsonl([(index * 0.25, 40, 2) for index in range(40)], 16)
    with pytest.raises(InputError, match=r"line 1: .* --block-tokens 16"):
        trace(tmp_path, content)
    with pytest.raises(InputError, match=r"line 2: `timestamp` is 0\.25.* --time-unit s"):
        trace(tmp_path, content, block_tokens=16)
    for unit, seconds in (("s", 9.75), ("ms", 0.00975), ("us", 9.75e-6)):
        assert trace(tmp_path, content, block_tokens=16, time_unit=unit).starts[-1] == seconds


@pytest.mark.parametrize("times", [(0, 1500.5, 3000), (0, 0, 1)])
def test_milliseconds_in_some_doubt_are_replayed_with_a_warning(tmp_path, times):
    content = jsonl([(time, 40, 2) for time in times])
    assert list(trace(tmp_path, content).starts) == [time / 1000 for time in times]
    assert "give --time-unit s" in trace(tmp_path, content).notes[1]
    assert len(trace(tmp_path, content, time_unit="ms").notes) == 1


def test_a_command_that_made_up_for_the_unit_with_its_scale_keeps_its_pace(tmp_path):
    content, slow = jsonl(REQUESTS, 16, **BAILIAN_KEYS), Sizes(load=0.001)
    replay = trace(tmp_path, content, block_tokens=16, sizes=slow)
    assert requests(replay) == REQUESTS
    assert replay.notes[1] == "That format counts seconds, as --time-unit s would."
    assert requests(trace(tmp_path, content, block_tokens=16)) == REQUESTS
    assert trace(tmp_path, content, sizes=slow).starts[-1] == 9500


def test_numbers_in_place_of_azures_dates_need_a_unit(tmp_path):
    content = "TIMESTAMP,ContextTokens,GeneratedTokens\n0,1200,44\n1250,30,7\n9500,500,100"
    with pytest.raises(InputError, match=r"line 2: .* --time-unit"):
        trace(tmp_path, content)
    assert requests(trace(tmp_path, content, time_unit="ms")) == REQUESTS


@pytest.mark.parametrize("option", [{"time_unit": "s"}, {"block_tokens": 16}, {"whole_blocks": 1}])
def test_an_option_that_a_format_cannot_use_is_refused(tmp_path, option):
    with pytest.raises(InputError, match=f"--{next(iter(option)).replace('_', '-')} does not"):
        trace(tmp_path, AZURE, **option)


def test_what_is_left_out_or_rounded_is_told(tmp_path):
    failed = "20,ChatGPT,0,0,0,API log\n21,ChatGPT,9,0,9,API log\n"
    replay = trace(tmp_path, BURSTGPT + failed, max_prompt_tokens=1000)
    assert requests(replay) == REQUESTS[1:]
    assert re.match(r"Rows left out: 1 had a prompt longer .* 2 had 0 tokens", replay.notes[1])
    with pytest.raises(InputError, match="no rows to replay: 3 had a prompt longer than 9 tokens"):
        trace(tmp_path, BURSTGPT, max_prompt_tokens=9)
    rounded = trace(tmp_path, jsonl(REQUESTS, 16, **BAILIAN_KEYS), sizes=Sizes(prompt=0.1))
    assert rounded.notes[1] == "A block of 16 tokens becomes 2: a prompt scale of 0.125."


def test_rows_are_sent_by_time_and_none_is_read_past_the_last_wanted(tmp_path):
    header, *rows = AZURE.splitlines(keepends=True)
    replay = trace(tmp_path, header + "".join(reversed(rows)) + '"never read', max_rows=3)
    assert requests(map(replay.conversation, replay.by_time())) == REQUESTS


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


SAVES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n,,\n").strip(),
    "quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces": each_line(lambda line: line.replace(",", " , ")),
    "more columns": each_line(lambda line: f'"a,""b",{line},,'),
    "reversed columns": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "german": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "title": lambda text: "Exported trace,,\n\n" + text,
    "capitals": str.upper,
    "floats": lambda text: text.replace(",30,", ",30.0,"),
    "joined": lambda text: text + "\N{BOM}" + text.splitlines()[0],
}


@pytest.mark.parametrize("save", SAVES)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, save):
    for content in (AZURE, AZURE_2024, BURSTGPT):
        assert trace(tmp_path, SAVES[save](content)) == trace(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "old", "new", "words"),
    [
        (AZURE, "2023-11-17 00:00:01.0000000", "00:01.0", "A spreadsheet rewrites"),
        (AZURE, "2023-11-17 00:00:01.0000000", "11/17/2023 0:00", "not '11/17/2023 0:00'"),
        (AZURE, "00:00:01.0000000", "00:00", "A spreadsheet rewrites"),
        (AZURE, "17 00:00:01", "31 00:00:01", "must be written like"),
        (AZURE, "01.0000000", "01Z", "with a time zone, but on line 2 a date with no"),
        (AZURE, "2023-11-17 00:00:01.0000000", "45247.0", "is a number, but on line 2 a date"),
        (AZURE, ",30,", ",1,030,", "3 columns and this row 4"),
        (AZURE, ",30,7", ",30", "3 columns and this row 2"),
        (AZURE, ",30,", ',"1,030",', "`ContextTokens` .* no thousands separator"),
        (AZURE, ",30,", ",1.000,", "no thousands separator"),
        (AZURE, ",30,", ",-30,", "0 or more"),
        (AZURE, ",30,7", ",30,", "`GeneratedTokens` must be a whole number"),
        (AZURE, ",30,", ",30000000000,", "over 10,000,000 tokens"),
        (BURSTGPT, "GPT-4", '"GPT-4', "a quote is out of place"),
        (BURSTGPT, "6.25", "1.94E+07", "A spreadsheet rewrites"),
        (BURSTGPT, "6.25", "nan", "must be written like 61.5"),
        (BURSTGPT, "6.25", '"6,250"', "thousands or decimals"),
        (BURSTGPT.replace(",", ";"), "6.25", "6.250", "thousands or decimals"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_csv_row_is_named_with_its_line(tmp_path, content, old, new, words):
    with pytest.raises(InputError, match=f"line 3: .*{words}"):
        trace(tmp_path, content.replace(old, new))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("time,in,out\n1,2,3", "line 1: .* ContextTokens.* Request tokens.* not 'time,in,out'"),
        (json.dumps(ROWS, indent=1), "line 1: expected one JSON object on each line"),
        ("version https://git-lfs.github.com/spec/v1\nsize 5", "git lfs pull"),
        (AZURE.splitlines()[0], "no rows"),
    ],
    ids=["other columns", "array", "pointer", "header only"],
)
def test_a_file_in_no_known_format_is_named(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        trace(tmp_path, content)
