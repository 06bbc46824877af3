"""Measures a worker as the host of an app's code: memory with an ORM, middleware and reloading.

python -m benchmarks.hosting [--only memory middleware reload] [--events 100000]
"""

import argparse
import asyncio
import textwrap
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from benchmarks import light_app
from benchmarks.backlog import DONE, DRAIN_RATE, fill
from benchmarks.figures import Figure, conclude
from benchmarks.stage import Stage, new_stage

_DJANGO = """
    import django
    from django.conf import settings
    from django.db import connection, models
    from psycopg.conninfo import conninfo_to_dict

    given = {key.upper(): value for key, value in conninfo_to_dict(URL).items()}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": given["DBNAME"]}
    settings.configure(DEBUG=True, DATABASES={"default": given | database | {"CONN_MAX_AGE": 600}})
    django.setup()

    class Note(models.Model):
        text = models.TextField()

        class Meta:
            app_label, db_table = "notes", "notes"
"""
_SQLALCHEMY = """
    from sqlalchemy import Column, Integer, Text, create_engine
    from sqlalchemy.orm import declarative_base, scoped_session, sessionmaker

    engine = create_engine(URL.replace(":", "+psycopg:", 1), pool_size=10)
    Session = scoped_session(sessionmaker(engine))

    class Note(declarative_base()):
        __tablename__ = "notes"
        id = Column(Integer, primary_key=True)
        text = Column(Text)
"""
_WITH_AN_ORM = {
    "Django, transactional": f"""{_DJANGO}
    @light.transactional("counted", orm="django")
    def note(events, db):
        Note.objects.bulk_create(Note(text=TEXT) for _ in events)
    """,
    "Django, external": f"""{_DJANGO}
    @light.external("counted")
    def note(event):
        Note.objects.create(text=TEXT)
    """,
    "SQLAlchemy, transactional": f"""{_SQLALCHEMY}
    @light.transactional("counted", orm=Session)
    def note(events, db):
        db.add_all(Note(text=TEXT) for _ in events)
    """,
    "SQLAlchemy, external": f"""{_SQLALCHEMY}
    @light.external("counted")
    def note(event):
        Session.add(Note(text=TEXT))
        Session.commit()
    """,
}
_HEAD = """
    import os
    from fanline import Consumer

    light, URL, TEXT = Consumer("light"), os.environ["FANLINE_DATABASE_URL"], "x" * 2000
"""
_EMPTY_MIDDLEWARE = "\n@light.middleware\ndef nothing(call):\n    yield\n"
_SAVED = """
    @light.transactional("counted")
    def note(events, db):
        db.execute("INSERT INTO notes (text) VALUES ('{}')")
"""
_ROUNDS = 9


@asynccontextmanager
async def stage_with_a_file() -> AsyncIterator[tuple[Stage, Path]]:
    async with new_stage(light_app.__file__) as stage:
        await stage.db.execute(f"CREATE TABLE notes (id serial, text text); {light_app.SCHEMA}")
        (file := stage.servers.home / "code/app.py").parent.mkdir()
        settings = stage.settings.model_copy(update={"app": (str(file),)})
        yield replace(stage, settings=settings), file


async def memory(events: int) -> list[Figure]:
    """What a worker gains from the first fifth of its events to the last."""
    figures = []
    async with stage_with_a_file() as (stage, file):
        stage.start("relay")
        for before, (name, source) in zip(count(0, events), _WITH_AN_ORM.items()):
            file.write_text(textwrap.dedent(_HEAD + source))
            await fill(stage, events)
            worker, sizes = stage.start("consume", "light"), []
            for goal in (events // 5, events):
                await stage.until(name, DONE, before + goal)
                sizes.append(psutil.Process(worker.pid).memory_info().rss / 1e6)
            await worker.stop()
            figures.append(Figure(f"{name}: memory at first", sizes[0], "MB"))
            figures.append(Figure("  gained by the end", sizes[1] - sizes[0], "MB", at_most=10))
    return figures


async def middleware(events: int) -> list[Figure]:
    plain, done = Path(light_app.__file__).read_text(), 0
    rates: dict[str, list[float]] = {"": [], _EMPTY_MIDDLEWARE: []}
    async with stage_with_a_file() as (stage, file):
        for turn in range(_ROUNDS):
            for added in sorted(rates, reverse=turn % 2 == 1):
                file.write_text(plain + added)
                await stage.db.execute("TRUNCATE applied")
                await fill(stage, events)
                relay = stage.start("relay")
                await stage.until("Queued", "SELECT (count(*) = 0)::int FROM fanline.outbox", 1)
                await relay.stop()
                await stage.settle()
                worker = stage.start("consume", "light")
                await stage.until("Applied", DONE, done := done + events)
                await worker.stop()
                rates[added].append(await stage.value(DRAIN_RATE))
    kept = median(wrapped / bare for bare, wrapped in zip(*rates.values(), strict=True))
    return [
        Figure("a drain without middleware", median(rates[""]), "events/s"),
        Figure("  with an empty one", kept, "times as fast", at_least=0.97),
    ]


async def reload(_events: int) -> list[Figure]:
    """From a save until the new code has handled an event."""
    seconds = []
    async with stage_with_a_file() as (stage, file):
        stage.settings = stage.settings.model_copy(update={"app": ("code/app.py",)})
        for version in range(_ROUNDS + 1):
            file.write_text(textwrap.dedent(_HEAD + _SAVED.format(version)))
            saved = time.monotonic()
            if not version:
                stage.start("up", "--reload", "--port", "0")
            async with asyncio.timeout(60):
                while not await stage.value(f"SELECT count(*) FROM notes WHERE text = '{version}'"):
                    await fill(stage, 1)
                    await asyncio.sleep(0.05)
            seconds.append(time.monotonic() - saved)
            await asyncio.sleep(4)  # The scheduler is restarted last.
    return [
        Figure("from a save to the new code", median(seconds[1:]), "s"),
        Figure("  the slowest", max(seconds[1:]), "s", at_most=2),
    ]


async def measure(parts: list[str], events: int) -> list[Figure]:
    return [figure for part in parts for figure in await PARTS[part](events)]


PARTS = {"memory": memory, "middleware": middleware, "reload": reload}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--events", type=int, default=100_000)
    given = parser.parse_args()
    conclude(asyncio.run(measure(given.only, given.events)))
