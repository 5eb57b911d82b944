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
