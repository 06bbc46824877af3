"""A TCP proxy on loopback whose connections can be cut or stalled."""

import asyncio
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self):
        self._writers = set()
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def in_front_of(self, url):
        """Starts, and returns the URL that leads through it."""
        parts = urlsplit(url)
        self._port = parts.port
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        own_port = self._server.sockets[0].getsockname()[1]
        return parts._replace(netloc=f"{parts.netloc.rpartition(':')[0]}:{own_port}").geturl()

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    @contextmanager
    def stalled(self):
        """No byte passes and nothing closes, as when a network drops packets."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def close(self):
        self._server.close()
        self._flowing.set()
        self.cut()

    async def _serve(self, client_reader, client_writer):
        writers = {client_writer}
        try:
            # asyncio would log the cancellation of each connection at the end of a run.
            with suppress(OSError, asyncio.CancelledError):
                reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
                writers.add(writer)
                self._writers |= writers
                await asyncio.gather(
                    self._pipe(client_reader, writer), self._pipe(reader, client_writer)
                )
        finally:
            self._writers -= writers
            for each in writers:
                each.close()

    async def _pipe(self, reader, writer):
        with suppress(OSError, RuntimeError):  # uvloop's word for a closed transport.
            while data := await reader.read(2**18):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()
