"""What billing's handlers call. Each can be taken away, and tells which events it has served."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

from fanline.errors import ServerAway
from fanline.postgres import database


class Server:
    """On loopback. `trouble` is how it misbehaves, if it does."""

    def __init__(self):
        self.trouble = None
        self._served = []
        # Bound and never listening, so that nothing else gets the port while it is refused.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]

    async def listen(self):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, reuse_port=True
        )

    def close(self):
        self._server.close()
        self._reservation.close()

    async def served(self):
        return list(self._served)

    @asynccontextmanager
    async def away(self, trouble):
        self.trouble = trouble
        if trouble == "refused":
            self._server.close()
        yield
        if trouble == "refused":
            await self.listen()
        self.trouble = None

    async def _serve(self, reader, writer):
        with suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError):
            await self._talk(reader, writer)
        writer.close()


class Payments(Server):
    event_type = "card.charge"

    async def _talk(self, reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        match self.trouble:
            case None:
                self._served.append(path[1:])
                writer.write(b"HTTP/1.0 204 Charged\r\n\r\n")
            case "429":
                writer.write(b"HTTP/1.0 429 Slow down\r\nRetry-After: 1\r\n\r\n")
            case "500" | "503":
                writer.write(f"HTTP/1.0 {self.trouble} Sorry\r\n\r\n".encode())
            case "hang":
                await reader.read()
            case _:
                writer.transport.abort()


class Mail(Server):
    event_type = "receipt.send"

    async def _talk(self, reader, writer):
        if self.trouble:
            writer.write(b"421 Try again later\r\n")
            return
        writer.write(b"220 Ready\r\n")
        while (command := (await reader.readuntil(b"\r\n")).strip().lower()) != b"quit":
            if command == b"data":
                writer.write(b"354 Go on\r\n")
                self._served.append((await reader.readuntil(b"\r\n.\r\n")).split()[0].decode())
            writer.write(b"250 OK\r\n")
        writer.write(b"221 Bye\r\n")


class Stock:
    """A table, which is taken away by a lock."""

    event_type = "stock.reserve"

    def __init__(self, pipeline):
        self._pipeline = pipeline

    async def served(self):
        return [event_id for (event_id,) in await self._pipeline.rows("TABLE reserved")]

    @asynccontextmanager
    async def away(self, trouble):
        with suppress(ServerAway):  # A later fault may kill PostgreSQL.
            async with database.connection(self._pipeline.settings) as db, db.transaction():
                await db.execute("LOCK reserved IN EXCLUSIVE MODE")
                yield
