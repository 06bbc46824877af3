"""Drives fanline as a user does: through its command, its tables and its broker."""

import asyncio
import json
import os
import signal
import textwrap
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

import aio_pika
import httpx

from fanline import emit_many_async
from fanline.amqp.publisher import Message, Publisher
from fanline.app import load_consumers
from fanline.outbox_relay.batch import publish_batch
from fanline.outbox_relay.cursors import Cursors
from fanline.postgres import database
from fanline.processes.environment import as_environment
from fanline.store import packs
from fanline.topology.declare import declare_app
from fanline.topology.layout import Layout
from tests.support import processes
from tests.support.waiting import eventually

FANLINE = processes.FANLINE


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Process:
    """A long-running `fanline` command, with its output in a file."""

    def __init__(self, arguments, child, log_file):
        self.arguments, self._child, self._log_file = arguments, child, log_file
        self.pid = child.pid

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    @property
    def running(self):
        return self._child.poll() is None

    async def logged(self, text):
        await eventually(lambda: text in self.log or not self.running)
        assert text in self.log

    async def exit_code(self, timeout=60):
        await eventually(lambda: not self.running, timeout=timeout)
        return self._child.returncode

    async def terminate(self, timeout=60):
        if self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        return await self.exit_code(timeout)

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def kill(self):
        processes.kill(self._child)


class Pipeline:
    def __init__(self, settings, directory):
        self.settings = settings
        self.directory = directory
        self.extra_environment = {}
        self.processes = []
        self.constants = {}
        self.fork = True
        """False starts each command as a new interpreter, which takes about a second."""

    def configure(self, **settings):
        """For example `configure(app=("timeline",), retry_delays=("50ms",))`."""
        self.settings = self.settings.model_copy(update=settings)

    def write_app(self, source, name="app.py"):
        """Makes this source the whole of FANLINE_APP."""
        file = self.directory / name
        file.write_text(textwrap.dedent(source))
        self.configure(app=(str(file),))

    @property
    def environment(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("FANLINE_")}
        home = {"FANLINE_HOME": str(self.directory / "home")}
        return inherited | home | as_environment(self.settings) | self.extra_environment

    def shorten(self, constant, value):
        """Sets a constant in every later command, as in `shorten("fanline.x.y.SECONDS", 0.1)`.

        The module must read it when it is used. Children of `up` and `autoscale` do not get it.
        """
        self.constants[constant] = value

    def _spawn(self, arguments, environment, out, err):
        arguments, environment = list(map(str, arguments)), self.environment | environment
        return processes.start(
            arguments, environment, self.directory, out, err, self.constants, fork=self.fork
        )

    def start(self, *arguments, **environment):
        log_file = self.directory / f"{len(self.processes)}-{arguments[0]}.log"
        with log_file.open("ab") as log:
            child = self._spawn(arguments, environment, log, log)
        self.processes.append(Process(arguments, child, log_file))
        return self.processes[-1]

    async def cli(self, *arguments, code=0, **environment):
        """Runs a command to its end, and checks its exit code unless `code` is None."""
        with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
            child = self._spawn(arguments, environment, out, err)
            try:
                assert await asyncio.to_thread(child.wait, 200) is not None, "It did not end."
            finally:
                processes.kill(child)
            out.seek(0)
            err.seek(0)
            result = Result(child.returncode, out.read(), err.read())
        assert code in (None, result.code), result
        assert not result.err.startswith("Traceback") and "\nTraceback" not in result.err, result
        return result

    async def declare(self):
        """`fanline topology declare`, without the cost of a process."""
        await declare_app(self.settings, load_consumers(self.settings.app).values())

    async def run(self, *consumers):
        """Declares, then starts a relay and a worker for each name. Returns the workers."""
        await self.declare()
        self.start("relay")
        return [self.start("consume", name) for name in consumers]

    async def relay_once(self):
        """Publishes all that is due, without the cost of a process."""
        async with database.connection(self.settings) as db, Publisher(self.settings) as publisher:
            while (done := await publish_batch(self.settings, db, publisher, Cursors())).claimed:
                assert not done.refused

    async def rows(self, query, parameters=None):
        """On a new connection each time, so that it works across a restart of PostgreSQL."""
        async with database.connection(self.settings) as db:
            cursor = await db.execute(query, parameters)
            return await cursor.fetchall() if cursor.description is not None else []

    async def value(self, query, parameters=None):
        rows = await self.rows(query, parameters)
        return rows[0][0] if rows else None

    async def until(self, query, expected, parameters=None, timeout=60):
        await eventually(lambda: self.value(query, parameters), expected, timeout=timeout)

    async def emit(self, event_type, *data, **options):
        """Commits one event for each item of data, and returns their ids."""
        async with database.connection(self.settings) as db, db.transaction():
            return await emit_many_async(db, event_type, data, **options)

    async def counts(self, consumer):
        """Deliveries by outcome: done, duplicate, ignored, retried, parked and dead."""
        query = "SELECT outcome, count FROM fanline.outcome_counts WHERE consumer = %s"
        return dict(await self.rows(query, [consumer]))

    @asynccontextmanager
    async def channel(self):
        async with await aio_pika.connect(self.settings.amqp_urls[0]) as connection:
            yield await connection.channel()

    async def queue(self, name):
        """Its `message_count`, of ready messages only, and its `consumer_count`."""
        async with self.channel() as channel:
            return (await channel.declare_queue(name, passive=True)).declaration_result

    async def depth(self, name):
        """A lane's is in events, as many may share a message."""
        messages = (await self.queue(name)).message_count
        if not (messages and (lane := Layout(self.settings.prefix).owner(name))):
            return messages
        async with database.connection(self.settings) as db:
            return await packs.events_in(db, *lane, messages)

    async def publish(self, *bodies, exchange="posts", key="", headers=None):
        """Straight to the broker. A body is bytes, or else is sent as JSON."""
        encoded = [b if isinstance(b, bytes) else json.dumps(b).encode() for b in bodies]
        async with Publisher(self.settings) as publisher:
            assert all(
                await publisher.publish([Message(exchange, key, b, headers) for b in encoded])
            )

    def management(self):
        """A client for the broker's HTTP API. The virtual host's name is `self.vhost`."""
        url = self.settings.management_url
        return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False)

    @property
    def vhost(self):
        return self.settings.amqp_urls[0].rpartition("/")[2]

    def close(self):
        for process in self.processes:
            process.kill()
            # pytest shows this only for a test that failed.
            print(f"--- fanline {' '.join(process.arguments)}\n{process.log[-4000:]}")
