"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import aiohttp

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--remote-debugging-port=0",
)
_PATIENCE_SECONDS = 30


@contextlib.contextmanager
def chromium():
    """Gives the address of a new browser's DevTools."""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # as root it starts no other way
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [CHROMIUM, *_FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            try:
                yield f"http://{_devtools_address(process.stderr)}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _devtools_address(messages):
    for line in messages:
        if match := re.search(r"listening on ws://([^/]+)", line):
            messages.close()  # or its later messages could fill the pipe
            return match[1]
        sys.stderr.write(line)
    raise RuntimeError("Chromium ended before it listened.")


class Tab:
    def __init__(self, socket):
        self.events = []
        self._socket = socket
        self._ids = itertools.count()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, devtools):
        async with aiohttp.ClientSession() as http:
            target = await (await http.put(f"{devtools}/json/new")).json()
            async with http.ws_connect(target["webSocketDebuggerUrl"]) as socket:
                tab = cls(socket)
                for domain in ("Runtime", "Log", "Network"):
                    await tab.call(f"{domain}.enable")
                await tab.emulate(width=1280)
                yield tab
            await http.get(f"{devtools}/json/close/{target['id']}")

    async def call(self, method, **params):
        number = next(self._ids)
        await self._socket.send_json({"id": number, "method": method, "params": params})
        while (message := await self._socket.receive_json()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    async def go(self, url):
        await self.call("Page.navigate", url=url)

    async def emulate(self, width, height=800, scheme="light", scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        await self.call("Emulation.setEmulatedMedia", features=features)

    async def evaluate(self, expression):
        reply = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        if "exceptionDetails" in reply:
            raise RuntimeError(reply["result"]["description"])
        return reply["result"].get("value")

    async def each(self, selector, expression="node.innerText"):
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return await self.evaluate(f"{nodes}.map(node => {expression})")

    async def rows(self, selector):
        return await self.each(
            f"{selector} > table > tbody > tr", "[...node.cells].map(c => c.innerText)"
        )

    async def click(self, selector):
        await self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    async def press(self, key):
        fields = {"Tab": {"windowsVirtualKeyCode": 9}, "Enter": {"text": "\r"}}[key]
        for kind in ("keyDown", "keyUp"):
            await self.call("Input.dispatchKeyEvent", type=kind, key=key, **fields)

    async def shows(self, selector, text, expression="node.innerText"):
        """Waits until one of these elements holds the text."""
        seen = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while not any(text in shown for shown in seen):
                    await asyncio.sleep(0.05)
                    try:
                        seen = await self.each(selector, expression)
                    except AssertionError as error:
                        # Chromium refuses a question that reaches it between two pages.
                        if "target navigated" not in str(error):
                            raise
                return
        raise AssertionError(f"{selector} shows {seen}, not {text!r}. Faults: {self.faults}")

    def params_of(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    @property
    def faults(self):
        """Exceptions, breaches of the policy and bad drawings. A failed request is no fault."""
        entries = [params["entry"] for params in self.params_of("Log.entryAdded")]
        logged = [entry["text"] for entry in entries if entry["source"] != "network"]
        return logged + self.params_of("Runtime.exceptionThrown")
