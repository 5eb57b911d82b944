"""The least that a proxy on aiohttp and uvloop can do: `python -m ...relay PORT UPSTREAM`."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web
from yarl import URL

from kvgate_loadtest.processes import HOST


async def serve(port: int, upstream: URL) -> None:
    async def relay(request: web.Request) -> web.StreamResponse:
        url, body = upstream.with_path(request.path), await request.read()
        headers = {"Content-Type": "application/json"}
        async with session.request(request.method, url, data=body, headers=headers) as reply:
            headers = {"Content-Type": reply.content_type}
            if reply.content_type != "text/event-stream":
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
            response = web.StreamResponse(headers=headers)
            await response.prepare(request)
            while chunk := await reply.content.readany():
                await response.write(chunk)
            await response.write_eof()
            return response

    app = web.Application(client_max_size=1 << 26)
    app.router.add_route("*", "/{path:.*}", relay)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await runner.setup()
        await web.TCPSite(runner, HOST, port).start()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), URL(sys.argv[2])))
