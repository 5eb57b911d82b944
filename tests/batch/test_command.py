import asyncio
import signal
import sys
from contextlib import AsyncExitStack

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from kvgate.batch.errors import Stopped
from kvgate_loadtest.sim.engine import EngineConfig
from kvgate_loadtest.sim.server import SimulatedVllm
from tests.batch.helpers import KEY, answer, hold, line, lines, refusal
from tests.support.gate import Gate, settings_for
from tests.support.waiting import until


async def start(files, url):
    flags = [files.input, "--out", files.out, "--url", url, "--key", KEY]
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvgate", "batch", *flags, stderr=asyncio.subprocess.PIPE
    )


async def ending(process):
    _, said = await process.communicate()
    assert KEY.encode() not in said
    assert b"Traceback" not in said
    return process.returncode, said.decode()


async def test_the_same_command_resumes_however_it_ended(files, stub):
    files.write(lines(12))

    async def interrupted(number, num_rows):
        stub.script += [answer] * 3
        stub.reply, num_posts = hold, len(stub.posts) + 15 - num_rows
        process = await start(files, stub.url)
        await until(lambda: len(stub.posts) == num_posts)
        await until(lambda: files.out.read_bytes().count(b"\n") == num_rows)
        process.send_signal(number)
        return await ending(process)

    assert (await interrupted(signal.SIGKILL, 3))[0] == -signal.SIGKILL
    status, said = await interrupted(signal.SIGINT, 6)
    assert (status, "6 of 12 succeeded, 6 still to run" in said) == (130, True)

    stub.reply = refusal(429, "budget_exceeded", "Spent.", x_should_retry="false")
    status, said = await ending(await start(files, stub.url))
    assert (status, "(budget_exceeded): Spent.\nkvgate: Run the same command" in said) == (3, True)

    stub.reply = answer
    stub.script.append(refusal(400, "invalid_request"))
    status, said = await ending(await start(files, stub.url))
    assert (status, "11 of 12 succeeded, 1 failed (1 invalid_request)." in said) == (1, True)

    assert (await ending(await start(files, stub.url)))[0] == 0
    files.assert_all_answered(12)


async def test_each_api_runs_through_a_real_proxy(files):
    def other(url, **body):
        return {"custom_id": url, "url": f"/v1/{url}", "body": {"model": "m", **body}}

    files.write(
        [
            line("chat", stream=True, stream_options={"include_usage": True}, max_tokens=3),
            other("completions", prompt="Once", max_tokens=3),
            other("embeddings", input=["a", "b"]),
            other("rerank", query="a", documents=["b", "c"]),
            line("long", max_tokens=10**6),
        ]
    )
    async with AsyncExitStack() as stack:
        vllm = SimulatedVllm(EngineConfig(speed=100), port=0, model="m")
        await stack.enter_async_context(vllm)
        tenants = {"night": {"api_keys": [KEY], "priority": "batch"}}
        gate = await Gate.start(stack, settings_for(vllm, tenants=tenants))
        await gate.all_up()
        rows = {row["custom_id"]: row for row in await files.run(gate.url)}
        logged = {record["request_id"] for record in await gate.records(6)}
    bodies = {name: row["response"]["body"] for name, row in rows.items()}
    assert ChatCompletion.model_validate(bodies["chat"]).usage.completion_tokens == 3
    assert Completion.model_validate(bodies["completions"]).choices[0].text
    assert len(CreateEmbeddingResponse.model_validate(bodies["embeddings"]).data) == 2
    assert len(bodies["rerank"]["results"]) == 2
    assert rows["long"]["error"]["code"] == "context_length_exceeded"
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in rows.values())
    assert {row["response"]["request_id"] for row in rows.values()} < logged


async def test_a_real_budget_stops_the_job_and_a_larger_one_finishes_it(files, tmp_path):
    files.write(line(f"r{number}", max_tokens=3) for number in range(30))

    async def run(tokens_per_day):
        async with AsyncExitStack() as stack:
            vllm = SimulatedVllm(EngineConfig(speed=100), port=0, model="m")
            await stack.enter_async_context(vllm)
            night = {"api_keys": [KEY], "priority": "batch", "tokens_per_day": tokens_per_day}
            settings = settings_for(vllm, state_dir=tmp_path, tenants={"night": night})
            gate = await Gate.start(stack, settings)
            await gate.all_up()
            await files.run(gate.url)

    with pytest.raises(Stopped, match=r"\(budget_exceeded\): .* It is renewed at .* Try again in"):
        await run(100)
    assert 0 < len(files.rows) < 30
    assert not any(row["error"] for row in files.rows)
    await run(100_000)
    files.assert_all_answered(30)
