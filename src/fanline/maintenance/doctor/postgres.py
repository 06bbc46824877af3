"""Whether PostgreSQL keeps what it commits, and has room for fanline."""

from collections.abc import AsyncIterator, Iterator, Mapping

from fanline.maintenance.doctor.finding import Finding, supported
from fanline.postgres.database import Connection
from fanline.processes.capacity import connection_room

OLDEST = "15"
# What the relay, the post service and one worker for each built-in consumer can open.
_WANTED_CONNECTIONS = 40

_SETTINGS = """
    SELECT name, current_setting(name) FROM unnest(ARRAY[
        'server_version', 'server_encoding', 'fsync', 'synchronous_commit', 'full_page_writes',
        'transaction_read_only']) AS name
"""


async def check_postgres(db: Connection) -> AsyncIterator[Finding]:
    for finding in judge_settings(dict(await (await db.execute(_SETTINGS)).fetchall())):
        yield finding
    room, own = await connection_room(db)
    free = room - own
    detail = f"{max(free, 0)} are free, and fanline uses {own}."
    if room >= _WANTED_CONNECTIONS and free >= _WANTED_CONNECTIONS / 4:
        yield Finding("postgres.connections", "ok", detail)
    else:
        remedy = "Raise max_connections or the role's or database's limit, or use PgBouncer."
        yield Finding("postgres.connections", "warning", f"{detail} {remedy}")


def judge_settings(settings: Mapping[str, str]) -> Iterator[Finding]:
    yield supported("postgres.version", settings["server_version"], OLDEST)
    if (encoding := settings["server_encoding"]) == "UTF8":
        yield Finding("postgres.encoding", "ok", encoding)
    else:
        remedy = "Use a database made with `createdb --encoding UTF8 --template template0`."
        yield Finding("postgres.encoding", "failed", f"It is {encoding}, not UTF8. {remedy}")
    if settings["transaction_read_only"] == "on":
        remedy = (
            "Point FANLINE_DATABASE_URL at the primary, with default_transaction_read_only off."
        )
        yield Finding("postgres.writable", "failed", f"It is read-only. {remedy}")
    off = [name for name in ("fsync", "synchronous_commit") if settings[name] == "off"]
    for name in off:
        yield Finding(
            "postgres.durability",
            "failed",
            f"{name} is off, so a crash can undo what was acknowledged. Set {name} = on.",
        )
    if settings["full_page_writes"] == "off":
        yield Finding(
            "postgres.durability",
            "warning",
            "full_page_writes is off. Turn it on, unless the storage cannot tear a page.",
        )
    elif not off:
        yield Finding("postgres.durability", "ok", "fsync and synchronous_commit are on.")
