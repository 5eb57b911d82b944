import errno
import os
import shutil
from pathlib import Path

import pytest

from kvgate.batch import results
from kvgate.batch.errors import Stopped, Unusable
from tests.batch.helpers import hold, line, lines, refusal


async def test_a_job_that_is_cut_anywhere_resumes_to_one_row_a_line(files, stub):
    files.write(lines(3))
    await files.run(stub.url)
    whole = files.out.read_bytes()
    first_end = whole.index(b"\n")
    for size in (0, 1, 30, first_end - 1, first_end, first_end + 1, first_end + 9, len(whole)):
        files.out.write_bytes(whole[:size])
        stub.posts.clear()
        await files.run(stub.url)
        files.assert_all_answered(3)
        assert len(stub.posts) == 3 - whole[: size + 1].count(b"\n")


async def test_zeros_after_a_loss_of_power_and_repeated_rows_are_dropped(files, stub):
    files.write(lines(2))
    await files.run(stub.url)
    whole = files.out.read_bytes()
    files.out.write_bytes(whole + whole + bytes(500))
    await files.run(stub.url)
    assert (files.out.read_bytes(), len(stub.posts)) == (whole, 2)


async def test_the_first_version_of_the_output_still_resumes(files, stub):
    shutil.copy(Path(__file__).with_name("results_v1.jsonl"), files.out)
    files.write([line("r0", "café", temperature=0.5), line("r1")])
    await files.run(stub.url)
    files.assert_all_answered(2)
    assert stub.prompts == ["question r1"]


async def test_a_job_of_the_first_release_keeps_its_whole_answers_and_runs_the_rest(files, stub):
    """That release wrote the output, from the input beside it."""
    shutil.copy(Path(__file__).with_name("input_v1.jsonl"), files.input)
    shutil.copy(Path(__file__).with_name("output_v1.jsonl"), files.out)
    whole = [row for row in files.rows if row["custom_id"] in ("chat", 7, "response", "message")]
    rows = await files.run(stub.url)
    assert rows[:4] == whole
    assert {row["custom_id"] for row in rows[4:]} == {"cut response", "cut message", "no url"}
    assert ([row["error"] for row in rows], len(stub.posts)) == ([None] * 7, 3)


async def test_failed_rows_are_replaced_in_the_same_file(files, stub, tmp_path):
    real = tmp_path / "real.jsonl"
    real.touch(0o600)
    files.out.symlink_to(real)
    files.write(lines(5))
    stub.script += [refusal(404, "model_not_found")] * 2
    assert sum(bool(row["error"]) for row in await files.run(stub.url)) == 2
    await files.run(stub.url)
    files.assert_all_answered(5)
    assert len(stub.posts) == 7
    assert "3 of 5 have succeeded, and 2 that failed will be tried again" in files.said
    assert (files.out.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert len(list(tmp_path.iterdir())) == 3


async def test_a_finished_job_needs_no_server(files, stub):
    files.write(lines(2))
    rows = await files.run(stub.url)
    stub.models = stub.reply = refusal(500, None)
    assert await files.run(stub.url) == rows


@pytest.mark.parametrize("now", [[line("r0"), line("r1", "edited")], [line("r0")]])
async def test_answers_to_lines_that_have_changed_are_neither_used_nor_lost(files, stub, now):
    files.write(lines(2))
    rows = await files.run(stub.url)
    files.write(now)
    with pytest.raises(Unusable, match=r"have changed: 1 in all.*custom_id 'r1'"):
        await files.run(stub.url)
    assert (files.rows, len(stub.posts)) == (rows, 2)


@pytest.mark.parametrize("text", [b"my notes", b'{"a": 1}', b'{"id": "batch_req_v1_\n{'])
async def test_some_other_file_is_left_alone(files, stub, text):
    files.write(lines(1))
    files.out.write_bytes(text)
    with pytest.raises(Unusable, match="line 1: this is not a row that kvgate batch wrote"):
        await files.run(stub.url)
    assert files.out.read_bytes() == text


@pytest.mark.parametrize("link", [os.link, os.symlink])
async def test_the_output_cannot_be_the_input(files, stub, link):
    files.write(lines(1))
    link(files.input, files.out)
    with pytest.raises(Unusable, match="--out is the input itself"):
        await files.run(stub.url)
    assert files.rows == lines(1)


async def test_a_second_copy_is_refused_even_after_the_file_was_rewritten(files, stub):
    files.write([b"bad", *lines(1)])
    await files.run(stub.url)
    with files.job(stub.url) as first:
        with pytest.raises(Unusable, match="another kvgate batch is writing"):
            await files.run(stub.url)
        await first.run()
        with pytest.raises(Unusable, match="another kvgate batch is writing"):
            await files.run(stub.url)


async def test_a_deleted_output_stops_the_job(files, stub):
    files.write(lines(1))
    stub.reply = lambda request: files.out.unlink() or hold(request)
    with pytest.raises(Stopped, match="was moved, deleted or replaced"):
        await files.run(stub.url)


def fill_disk_at(patch, num_bytes):
    class Filling(results.FileIO):
        def write(self, data):
            if (room := num_bytes - os.fstat(self.fileno()).st_size) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:room])

    patch.setattr(results, "FileIO", Filling)


async def test_a_full_disk_stops_the_job_and_leaves_whole_rows(files, stub, monkeypatch, tmp_path):
    files.write([b"bad", *lines(20)])
    with monkeypatch.context() as patch:
        fill_disk_at(patch, 1000)
        with pytest.raises(Stopped, match="No space left"):
            await files.run(stub.url)
        rows = files.rows
        assert 1 < len(rows) < 20
        fill_disk_at(patch, 100)  # too little for the copy without the failed row
        with pytest.raises(Stopped, match="No space left"):
            await files.run(stub.url)
        assert (files.rows, len(list(tmp_path.iterdir()))) == (rows, 2)
    files.write(lines(20))
    await files.run(stub.url)
    files.assert_all_answered(20)


def test_the_lock_ends_with_the_job_though_a_sync_is_still_under_way(tmp_path, monkeypatch):
    path, in_use = tmp_path / "out.jsonl", []
    # A system call that has not returned keeps the file open, as a second descriptor does.
    monkeypatch.setattr(os, "fsync", lambda descriptor: in_use.append(os.dup(descriptor)))
    first = results.Results(path)
    first.sync()
    with pytest.raises(Unusable, match="another kvgate batch"):
        results.Results(path)
    first.close()
    results.Results(path).close()
    os.close(*in_use)
