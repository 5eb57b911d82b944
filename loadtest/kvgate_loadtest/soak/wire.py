"""One proxy's way to the store: `python -m ...wire SOCKET STORE_SOCKET`.

Freezing this process is a partition: nothing is refused, and what was sent arrives late.
"""

import asyncio
import sys
from contextlib import closing, suppress

import uvloop


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def serve(path: str, store_path: str) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            from_store, to_store = await asyncio.open_unix_connection(store_path)
            await asyncio.gather(_copy(reader, to_store), _copy(from_store, writer))

    await (await asyncio.start_unix_server(join, path)).serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
