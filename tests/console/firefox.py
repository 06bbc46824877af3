"""The system's Firefox over WebDriver BiDi, since Playwright drives only its own patched build.

It has the few methods of Playwright's page that `using.py` needs, under the same names.
"""

import asyncio
import base64
import itertools
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager

import aiohttp

from tests.support.waiting import eventually

_KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue007",
    "Shift": "\ue008",
    "Escape": "\ue00c",
    "Space": " ",
    "End": "\ue010",
    "Home": "\ue011",
}
_PREFERENCES = {
    "network.dns.disabled": True,  # The tests use a loopback address, and it needs no other.
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "ui.prefersReducedMotion": 1,
    "ui.systemUsesDarkTheme": 0,
}


class Firefox:
    def __init__(self, socket, faults):
        self._socket, self._faults, self._ids = socket, faults, itertools.count()
        self.keyboard = self

    async def _send(self, method, **parameters):
        asked = next(self._ids)
        await self._socket.send_json({"id": asked, "method": method, "params": parameters})
        while (message := await self._socket.receive_json()).get("id") != asked:
            if (entry := message.get("params", {})).get("level") == "error":
                self._faults.append(entry["text"])
        assert message["type"] == "success", message
        return message["result"]

    async def begin(self):
        await self._send("session.new", capabilities={})
        await self._send("session.subscribe", events=["log.entryAdded"])
        self._tab = (await self._send("browsingContext.create", type="tab"))["context"]

    async def goto(self, url):
        await self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    async def go_back(self):
        await self._send("browsingContext.traverseHistory", context=self._tab, delta=-1)

    async def set_viewport_size(self, size):
        await self._send("browsingContext.setViewport", context=self._tab, viewport=size)

    async def evaluate(self, function, argument=None):
        call = f"await ({function})({json.dumps(argument)})"
        answer = await self._send(
            "script.evaluate",
            expression=f"(async () => JSON.stringify({call} ?? null))()",
            target={"context": self._tab},
            awaitPromise=True,
        )
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    async def screenshot(self, path):
        shot = await self._send("browsingContext.captureScreenshot", context=self._tab)
        path.write_bytes(base64.b64decode(shot["data"]))

    async def press(self, chord):
        keys = [_KEYS[name] if len(name) > 1 else name for name in chord.split("+")]
        await self._act([("keyDown", key) for key in keys] + [("keyUp", key) for key in keys[::-1]])

    async def type(self, text):
        await self._act([(kind, key) for key in text for kind in ("keyDown", "keyUp")])

    async def _act(self, steps):
        actions = [{"type": kind, "value": key} for kind, key in steps]
        keyboard = {"type": "key", "id": "keyboard", "actions": actions}
        await self._send("input.performActions", context=self._tab, actions=[keyboard])


@asynccontextmanager
async def launched(program, profile, faults):
    """`faults` gets each error that a page logs."""
    profile.mkdir()
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in _PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    process = await asyncio.create_subprocess_exec(
        *(program, "--headless", "--no-remote", "--profile", profile),
        *("--remote-debugging-port", "0", "about:blank"),
        env=os.environ | {"HOME": str(profile)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        note = profile / "WebDriverBiDiServer.json"
        port = json.loads(await eventually(lambda: note.exists() and note.read_text()))["ws_port"]
        url = f"ws://127.0.0.1:{port}/session"
        async with aiohttp.ClientSession() as http, http.ws_connect(url, max_msg_size=0) as socket:
            await (page := Firefox(socket, faults)).begin()
            yield page
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
