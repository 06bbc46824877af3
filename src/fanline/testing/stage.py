"""The process behind the pytest fixtures: it holds their servers, database and workers.

It answers calls from `fanline.testing.flow`, a line of JSON each, and cleans up when its input
ends, so also when pytest is killed.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import msgspec
import psycopg
from psycopg.sql import SQL, Identifier

from fanline.app import load_consumers
from fanline.cli.running import run
from fanline.dead_letters import browse
from fanline.dead_letters.selection import Selection
from fanline.embedded import Embedded
from fanline.errors import FanlineError, UsageError
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.processes.children import Child
from fanline.settings import Settings
from fanline.topology.declare import declare_app

_QUICK = {"FANLINE_RETRY_DELAYS": ",".join(["20ms"] * 6), "FANLINE_RELAY_POLL": "20ms"}
_STOP_SECONDS = 10
# One statement, so that an event which moves on meanwhile is seen in one place or the other.
_UNFINISHED = """
    SELECT 'the outbox', count(*) FROM fanline.outbox WHERE available_at <= now()
    HAVING count(*) > 0
    UNION ALL
    SELECT name, count(*) FROM fanline.consumers, fanline.outstanding(name) GROUP BY name
"""
_FORGET_ALL = "SET lock_timeout = '10s'; DROP SCHEMA fanline CASCADE"


class Stage:
    def __init__(self, at_end: ExitStack) -> None:
        self._at_end = at_end
        self._children: list[Child] = []

    def open_database(self) -> dict[str, str]:
        if home := os.environ.get("FANLINE_TEST_HOME"):
            servers = Embedded(home)
            servers.start()
        else:
            servers = self._at_end.enter_context(Embedded.throwaway())
        urls, name = servers.urls, _fresh_name()

        def administer(statement: SQL) -> None:
            with psycopg.connect(urls.database, autocommit=True) as admin:
                admin.execute(statement.format(Identifier(name)))

        administer(SQL("CREATE DATABASE {} TEMPLATE template0"))
        self._at_end.callback(administer, SQL("DROP DATABASE {} WITH (FORCE)"))
        # The role has the name of the schema, where the project's tables would otherwise go.
        administer(SQL("ALTER DATABASE {} SET search_path = public"))
        self.migrate(url := _with_path(urls.database, name))
        return {
            "FANLINE_DATABASE_URL": url,
            "FANLINE_AMQP_URL": urls.amqp,
            "FANLINE_REDIS_URL": urls.redis,
            "FANLINE_MANAGEMENT_URL": urls.management,
        }

    def migrate(self, url: str) -> None:
        async def apply() -> None:
            async with database.connection(Settings.model_construct(database_url=url)) as db:
                await migrate(db)

        run(apply())

    def open_flow(self, logs: str) -> dict[str, str]:
        self._logs, self._settings = Path(logs), Settings.load()
        settings, name = self._settings, _fresh_name()
        self._empty_schema()
        api = httpx.Client(base_url=settings.management_url, timeout=60, trust_env=False)
        self._at_end.enter_context(api).put(f"/api/vhosts/{name}", json={}).raise_for_status()
        self._at_end.callback(api.delete, f"/api/vhosts/{name}")
        self._at_end.callback(self._stop)
        quick = {key: os.environ.get(key) or value for key, value in _QUICK.items()}
        # The namespace keeps an earlier test's Redis keys from hiding an event with the same id.
        own = {"FANLINE_AMQP_URL": _with_path(settings.amqp_url, name), "FANLINE_NAMESPACE": name}
        return quick | own

    def drain(self, environment: dict[str, str], seconds: float) -> None:
        self._start(environment)
        deadline = time.monotonic() + seconds
        with psycopg.connect(self._settings.database_url, autocommit=True) as db:
            while unfinished := db.execute(_UNFINISHED).fetchall():
                if ended := next((child for child in self._children if not child.running), None):
                    raise FanlineError(f"`fanline {ended.name}` {ended.ending}: {ended.last_words}")
                if time.monotonic() > deadline:
                    where = ", ".join(f"{count} for {place}" for place, count in unfinished)
                    raise FanlineError(
                        f"Events still wait after {seconds:g} s: {where}. See the workers' logs in "
                        f"{self._logs}."
                    )
                time.sleep(0.03)

    def dead_letters(self) -> list[browse.Letter]:
        async def read() -> list[browse.Letter]:
            async with database.connection(self._settings) as db:
                return [letter async for page in browse.pages(db, Selection()) for letter in page]

        return sorted(run(read()), key=lambda letter: letter.id)

    def command(self, arguments: list[str], environment: dict[str, str]) -> str:
        self._start(environment)
        command = [sys.executable, "-P", "-m", "fanline", *arguments]
        ended = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if ended.returncode:
            raise FanlineError(ended.stderr.strip() or ended.stdout.strip())
        return ended.stdout

    def _start(self, environment: dict[str, str]) -> None:
        if self._children:
            return
        os.environ.update(environment)
        settings = Settings.load()
        if "app" not in settings.model_fields_set:
            raise UsageError(
                "fanline_flow does not know your consumers. Set `fanline_app` in pytest's "
                "configuration, or FANLINE_APP."
            )
        consumers = load_consumers(settings.app)
        run(declare_app(settings, consumers.values()))
        for arguments in (("relay",), ("dlq", "archive"), *(("consume", c) for c in consumers)):
            log = self._logs / f"{'-'.join(arguments)}.log"
            self._children.append(Child(*arguments, environment=environment, log_file=log).start())

    def _stop(self) -> None:
        """Gently, so that lifespans end and coverage is written. pytest shows logs on a failure."""

        async def stop_all() -> None:
            await asyncio.gather(*(child.stop(_STOP_SECONDS) for child in self._children))

        run(stop_all())
        for log in sorted(self._logs.glob("*.log")):
            print(f"--- {log}\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)

    def _empty_schema(self) -> None:
        try:
            with psycopg.connect(self._settings.database_url, autocommit=True) as db:
                db.execute(_FORGET_ALL)
        except psycopg.errors.LockNotAvailable:
            raise FanlineError(
                "An open transaction has used the outbox, so it cannot be emptied. End it first."
            ) from None
        self.migrate(self._settings.database_url)


def _fresh_name() -> str:
    return f"test_{secrets.token_hex(6)}"


def _with_path(url: str, path: str) -> str:
    return urlsplit(url)._replace(path=f"/{path}").geturl()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # The app may print as it loads.
    with answers, ExitStack() as at_end:
        stage = Stage(at_end)
        for line in sys.stdin:
            method, arguments = json.loads(line)
            try:
                answer = [getattr(stage, method)(**arguments), None]
            except FanlineError as error:
                answer = [None, str(error)]
            answers.write(msgspec.json.encode(answer) + b"\n")


if __name__ == "__main__":
    main()
