"""The outside service that the external handlers call. It keeps every call."""

import asyncio
import json
import time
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
        self.calls, self._called = [], asyncio.Event()

    async def next_caller(self):
        self._called.clear()
        await self._called.wait()
        return self.calls[-1].caller

    async def listen(self, address):
        self.server = await asyncio.start_server(self._serve, address, 0)
        self.address = f"{address}:{self.server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        try:
            if line := await reader.readline():
                self.calls.append(call := Call(**json.loads(line), began=time.monotonic()))
                self._called.set()
                await asyncio.sleep(_SECONDS.get(call.tenant, 0.005))
                call.ended = time.monotonic()
                writer.write(b".")
        except (OSError, asyncio.CancelledError):
            return
        finally:
            writer.close()
