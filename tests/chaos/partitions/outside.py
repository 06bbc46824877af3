"""The outside service that the external handlers call. It keeps every call."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass

# The slow tenant's calls meet `max_running`, and the others' meet the rate.
_SECONDS = {"slow": 0.15}


@dataclass
class Call:
    service: str
    id: str
    caller: str
    key: str | None
    n: int | None
    tenant: str | None
    began: float
    ended: float = float("inf")


class Outside:
    def __init__(self):
        self.calls, self._awaited = [], []

    async def next_caller(self):
        self._awaited.append(caller := Future())
        return await asyncio.wrap_future(caller)

    def listen(self, address):
        """In a thread, since a fault can block the run's loop for seconds, and times would lie."""
        listener = socket.create_server((address, 0))
        self.address = f"{address}:{listener.getsockname()[1]}"
        threading.Thread(target=asyncio.run, args=[self._accept(listener)], daemon=True).start()

    async def _accept(self, listener):
        await (await asyncio.start_server(self._serve, sock=listener)).serve_forever()

    async def _serve(self, reader, writer):
        with closing(writer), suppress(OSError):
            if line := await reader.readline():
                self.calls.append(call := Call(**json.loads(line), began=time.monotonic()))
                while self._awaited:
                    with suppress(InvalidStateError):  # Its waiter has given up.
                        self._awaited.pop().set_result(call.caller)
                await asyncio.sleep(_SECONDS.get(call.tenant, 0.005))
                call.ended = time.monotonic()
                writer.write(b".")
