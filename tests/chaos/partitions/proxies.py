"""The same hosts and links on loopback, with a proxy before each server's port."""

import asyncio
import random
import secrets
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import psutil

from tests.chaos.partitions.hosts import Host

_RETRANSMISSION_SECONDS = 0.2
_GATHERING_SECONDS = 0.2
"""New connections wait so long during a fault, to share one search for their hosts."""


class Proxies:
    """A link that drops packets passes no bytes, and closes nothing."""

    address = "127.0.0.1"
    has_disks = False

    def __init__(self, directory):
        self._directory, self._hosts, self._servers = directory, {}, []
        self._subnet = f"127.{1 + secrets.randbelow(250)}"
        self._dropped, self._slow = Counter(), []
        self._clients, self._unknown = {}, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.close()

    async def add_host(self, name, ports=()):
        (directory := self._directory / name).mkdir()
        addresses = [f"{self._subnet}.{side}.{len(self._hosts) + 10}" for side in (0, 1)]
        host = self._hosts[name] = Host(name, directory, *addresses)
        for port in ports:
            serve = partial(self._serve, host, port)
            self._servers.append(await asyncio.start_server(serve, host.address, port))
        return host

    def add_disk(self, directory, megabytes):
        directory.mkdir()

    @contextmanager
    def dropping(self, links):
        self._search()
        self._dropped += Counter(links)
        try:
            yield
        finally:
            self._dropped -= Counter(links)

    @contextmanager
    def slowing(self, links, seconds=0.0, loss=0.0):
        self._search()
        self._slow.append(slow := (links, seconds, loss))
        yield
        self._slow.remove(slow)

    async def _serve(self, server, port, client_reader, client_writer):
        writers, client = [client_writer], client_writer.get_extra_info("peername")
        self._unknown.add(client)
        there = partial(self._passage, server, client, inward=True)
        back = partial(self._passage, server, client, inward=False)
        try:
            with suppress(OSError, asyncio.CancelledError):
                await there()
                await back()
                reader, writer = await asyncio.open_connection(server.own_address, port)
                writers.append(writer)
                await asyncio.gather(
                    _pipe(client_reader, writer, there), _pipe(reader, client_writer, back)
                )
        finally:
            self._unknown.discard(client)
            self._clients.pop(client, None)
            for writer in writers:
                writer.close()

    async def _passage(self, server, client, *, inward):
        faulty = chain(self._dropped, *(links for links, _, _ in self._slow))
        if not any(server in link for link in faulty):
            return
        if client in self._unknown:
            await asyncio.sleep(_GATHERING_SECONDS)
        if client in self._unknown:
            self._search()
        host = self._clients.get(client)
        link = (host, server) if inward else (server, host)
        for _, seconds, loss in [slow for slow in self._slow if link in slow[0]]:
            await asyncio.sleep(seconds + _RETRANSMISSION_SECONDS * (random.random() < loss))
        while self._dropped[link]:
            await asyncio.sleep(0.1)

    def _search(self):
        """Finds each client's host by its working directory. The run itself is on no host.

        It reads every process's files, so it waits for a fault. Later the client may be dead.
        """
        sought, self._unknown = self._unknown, set()
        for connection in psutil.net_connections("tcp4") if sought else ():
            if connection.laddr in sought and connection.pid:
                with suppress(psutil.Error, ValueError):
                    place = Path(psutil.Process(connection.pid).cwd()).relative_to(self._directory)
                    self._clients[connection.laddr] = self._hosts[place.parts[0]]


async def _pipe(reader, writer, passage):
    with suppress(OSError, RuntimeError):  # uvloop's word for a closed transport.
        while data := await reader.read(2**20):
            await passage()
            writer.write(data)
            await writer.drain()
    await passage()
    writer.close()
