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


class Proxies:
    """A link that drops packets passes no bytes, and closes nothing."""

    address = "127.0.0.1"
    has_disks = False

    def __init__(self, directory):
        self._directory, self._hosts, self._servers = directory, {}, []
        self._subnet = f"127.{1 + secrets.randbelow(250)}"
        self._dropped, self._slow = Counter(), []
        self._clients, self._sought, self._searching = {}, set(), asyncio.Lock()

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
        self._dropped += Counter(links)
        try:
            yield
        finally:
            self._dropped -= Counter(links)

    @contextmanager
    def slowing(self, links, seconds=0.0, loss=0.0):
        self._slow.append(slow := (links, seconds, loss))
        yield
        self._slow.remove(slow)

    async def _serve(self, server, port, client_reader, client_writer):
        writers, client = [client_writer], client_writer.get_extra_info("peername")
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
            self._clients.pop(client, None)
            for writer in writers:
                writer.close()

    async def _passage(self, server, client, *, inward):
        faulty = chain(self._dropped, *(links for links, _, _ in self._slow))
        if not any(server in link for link in faulty):
            return
        host = await self._host_at(client)
        link = (host, server) if inward else (server, host)
        for _, seconds, loss in [slow for slow in self._slow if link in slow[0]]:
            await asyncio.sleep(seconds + _RETRANSMISSION_SECONDS * (random.random() < loss))
        while self._dropped[link]:
            await asyncio.sleep(0.1)

    async def _host_at(self, client):
        """A search reads every process's files, so those who wait for one share it."""
        if client not in self._clients:
            self._sought.add(client)
            async with self._searching:
                if client not in self._clients:
                    sought, self._sought = self._sought, set()
                    self._clients |= await asyncio.to_thread(self._search, sought)
        return self._clients[client]

    def _search(self, clients):
        """A process works in its host's directory. The run itself is on no host."""
        found = dict.fromkeys(clients)
        for connection in psutil.net_connections("tcp4"):
            if connection.laddr in found and connection.pid:
                with suppress(psutil.Error, ValueError):
                    place = Path(psutil.Process(connection.pid).cwd()).relative_to(self._directory)
                    found[connection.laddr] = self._hosts[place.parts[0]]
        return found


async def _pipe(reader, writer, passage):
    with suppress(OSError, RuntimeError):  # uvloop's word for a closed transport.
        while data := await reader.read(2**20):
            await passage()
            writer.write(data)
            await writer.drain()
    await passage()
    writer.close()
