"""Ways for the mock vLLM to answer. Each function gives a coroutine function of one call."""

import json

from aiohttp import web

NUM_OUTPUT_TOKENS = 5


def event(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def token_event(text="word "):
    choice = {"index": 0, "delta": {"content": text}, "text": text}
    return event({"id": "1", "object": "chat.completion.chunk", "choices": [choice]})


def error_event(code):
    return event({"error": {"message": "The engine says no.", "code": code}})


def answer(*, hold_after=None, prompt_tokens=None):
    """A whole answer. With `hold_after`, it pauses after so many events until it is released."""

    async def behave(call):
        prompt = call.num_prompt_tokens if prompt_tokens is None else prompt_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": NUM_OUTPUT_TOKENS}
        if call.body.get("stream") is not True:
            if hold_after is not None:
                await call.released.wait()
            message = {"role": "assistant", "content": "word " * NUM_OUTPUT_TOKENS}
            return web.json_response({"choices": [{"message": message}], "usage": usage})
        response = await _open_stream(call)
        for index in range(NUM_OUTPUT_TOKENS):
            if index == hold_after:
                await call.released.wait()
            await response.write(token_event())
        if (call.body.get("stream_options") or {}).get("include_usage"):
            await response.write(event({"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    return behave


def generates(*steps, then="end"):
    """A chat stream as vLLM writes it. Each step is its text and its number of tokens.

    A step with no text is one that a parser holds back. `then` is as for `streams`.
    """

    async def behave(call):
        options, prompt = call.body.get("stream_options") or {}, call.num_prompt_tokens
        has_ids = call.body.get("return_token_ids") and call.body.get("include_reasoning", True)

        def usage(total):
            return {"usage": {"prompt_tokens": prompt, "completion_tokens": total}}

        def chunk(delta, total, ids=None, finish=None, **more):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            choice |= {"token_ids": [7] * ids} if has_ids and ids is not None else {}
            running = usage(total) if options.get("continuous_usage_stats") else {}
            return event({"choices": [choice], **running, **more})

        prompt_ids = {"prompt_token_ids": [7] * prompt} if has_ids else {}
        chunks, total = [chunk({"role": "assistant", "content": ""}, 0, **prompt_ids)], 0
        for text, num_tokens in steps:
            total += num_tokens
            if text or has_ids:
                chunks.append(chunk({"content": text} if text else {}, total, num_tokens))
        if then == "end":
            chunks.append(chunk({}, total, 0, "stop" if steps else "abort"))
            chunks += [event({"choices": [], **usage(total)})] * bool(options.get("include_usage"))
            chunks.append(b"data: [DONE]\n\n")
        return await streams(*chunks, then=then)(call)

    return behave


def aborts():
    """The empty 200 of an engine that is draining."""

    async def behave(call):
        if call.body.get("stream"):
            return await generates()(call)
        usage = {"prompt_tokens": call.num_prompt_tokens, "completion_tokens": 0}
        return web.json_response({"choices": [{"finish_reason": "abort"}], "usage": usage})

    return behave


def held(after=1):
    return answer(hold_after=after)


def status(code, headers=None, message="The engine says no."):
    async def behave(call):
        body = {"error": {"message": message, "code": code}}
        return web.json_response(body, status=code, headers=headers)

    return behave


def replies(body):
    async def behave(call):
        return web.json_response(body)

    return behave


def streams(*chunks, then="end"):
    """Sends `chunks`. `then` is to "end" the response, or to "die" or "pause" until released."""

    async def behave(call):
        response = await _open_stream(call)
        for chunk in chunks:
            await response.write(chunk)
        if then != "end":
            await call.released.wait()
        if then == "die":
            call.request.transport.close()
        return response

    return behave


def drops():
    """Closes the connection without a reply."""

    async def behave(call):
        call.request.transport.abort()
        return web.Response()

    return behave


def floods():
    """Streams for as long as anything reads."""

    async def behave(call):
        response = await _open_stream(call)
        while True:
            await response.write(token_event("x" * 60_000))

    return behave


async def _open_stream(call):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(call.request)
    return response
