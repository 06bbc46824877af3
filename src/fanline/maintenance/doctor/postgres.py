"""Whether PostgreSQL keeps what it commits, and has room for fanline."""

import asyncio
from collections.abc import Iterator, Mapping

from fanline.errors import ServerAway
from fanline.maintenance.doctor.finding import Finding, failed, ok, supported, warning
from fanline.postgres import database
from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.processes.capacity import SERVICE_CONNECTIONS, connection_room
from fanline.settings import Settings

OLDEST = "15"
_WANTED_CONNECTIONS = SERVICE_CONNECTIONS + 28  # And four workers of one handler each.
_WANTED_FREE = 10

_SETTINGS = """
    SELECT name, current_setting(name) FROM unnest(ARRAY[
        'server_version', 'server_encoding', 'fsync', 'synchronous_commit', 'full_page_writes',
        'transaction_read_only', 'default_transaction_isolation']) AS name
"""
_REPLICATION = """
    SELECT pg_is_in_recovery(), current_setting('synchronous_standby_names') <> ''
           AND current_setting('synchronous_commit') NOT IN ('off', 'local')
"""


async def check_postgres(db: Connection) -> list[Finding]:
    findings = judge_settings(dict(await fetch(db, _SETTINGS)))
    room, own = await connection_room(db)
    detail = f"{max(room - own, 0)} are free, and fanline uses {own}."
    if room >= _WANTED_CONNECTIONS and room - own >= _WANTED_FREE:
        return [*findings, ok("postgres.connections", detail)]
    remedy = "Raise max_connections or the role's or database's limit, or use PgBouncer."
    return [*findings, warning("postgres.connections", f"{detail} {remedy}")]


async def check_hosts(settings: Settings) -> list[Finding]:
    """A standby that is dead or misspelt would otherwise show only at a failover."""
    return await asyncio.gather(*map(_host, database.each_host(settings)))


async def _host(settings: Settings) -> Finding:
    try:
        async with database.connection(settings) as db:
            [(is_standby, waits)] = await fetch(db, _REPLICATION)
            role = f"{db.info.host}:{db.info.port} is {'a standby' if is_standby else 'a primary'}."
    except ServerAway as error:
        return warning("postgres.hosts", str(error))
    if is_standby or waits:
        return ok("postgres.hosts", role)
    harm = "It waits for no standby, so a failover can lose commits."
    return warning("postgres.hosts", f"{role} {harm} Make one synchronous.")


def judge_settings(settings: Mapping[str, str]) -> Iterator[Finding]:
    yield supported("postgres.version", settings["server_version"], OLDEST)
    if (encoding := settings["server_encoding"]) == "UTF8":
        yield ok("postgres.encoding", encoding)
    else:
        remedy = "Use a database made with `createdb --encoding UTF8 --template template0`."
        yield failed("postgres.encoding", f"It is {encoding}, not UTF8. {remedy}")
    if settings["transaction_read_only"] == "on":
        remedy = "Point FANLINE_DATABASE_URL at the primary, with default_transaction_read_only off"
        yield failed("postgres.writable", f"It is read-only. {remedy}.")
    if (isolation := settings.get("default_transaction_isolation")) not in (None, "read committed"):
        cause = f"It is {isolation}, and behind a pooler fanline cannot change that for itself."
        remedy = "Give it a role with default_transaction_isolation = 'read committed'."
        yield failed("postgres.isolation", f"{cause} {remedy}")
    off = [name for name in ("fsync", "synchronous_commit") if settings[name] == "off"]
    for name in off:
        detail = f"{name} is off, so a crash can undo what was acknowledged. Set {name} = on."
        yield failed("postgres.durability", detail)
    if settings["full_page_writes"] == "off":
        detail = "full_page_writes is off. Turn it on, unless the storage cannot tear a page."
        yield warning("postgres.durability", detail)
    elif not off:
        yield ok("postgres.durability", "fsync and synchronous_commit are on.")
