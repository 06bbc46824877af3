"""Connections to PostgreSQL. They are in autocommit: open a transaction where you need one."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import certifi
import psycopg
from psycopg import AsyncConnection
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from fanline.errors import FanlineError, ServerAway, UsageError, connection_remedy
from fanline.postgres.hosts import AnyHostConnection, cause_of, connect_in_turn
from fanline.postgres.pool_connection import LendingPool, PoolConnection
from fanline.postgres.pool_connection import Pool as Pool
from fanline.postgres.scripts import run_script
from fanline.postgres.sessions import GIVING_UP_ON_THE_HOST, OWN_SETTINGS
from fanline.settings import Settings, check_host
from fanline.text import one_line

if TYPE_CHECKING:
    from fanline import Consumer

Connection = AsyncConnection[Any]

OUTBOX_CHANNEL = "fanline_outbox"
"""A notification here wakes the relays before their next poll."""

# Connection failures, exhausted resources, a server that shuts down, a standby, a time limit.
_AWAY_SQLSTATES = ("08", "53100", "53300", "57P", "58030", "25006", "25P03", "25P04")
# A statement or lock timeout, a cancel, no memory, a conflict: the same statement may work later.
_GIVEN_UP_SQLSTATES = ("57014", "55P03", "53200", "40001", "40P01")
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "application_name": "fanline",
}
_SEVERAL_HOSTS = {
    # libpq would take the first that answers, even if it is a standby.
    "target_session_attrs": "read-write",
    # Another host may have taken over from a silent one, so all connections to that end soon.
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
_OF_A_HOST = ("host", "hostaddr", "port")
# A pooler tells its client a process id of its own making.
_BACKEND_PID = "SELECT pg_backend_pid()"
_FIRST_ANSWER_SECONDS = 15


async def connect(settings: Settings) -> Connection:
    with explained(settings):
        db = await AnyHostConnection.connect(**_options(settings))
    try:
        async with deadline(settings, _FIRST_ANSWER_SECONDS):
            await _set_up(_own_session(settings), db)
    except BaseException:
        await db.close()
        raise
    return db


def each_host(settings: Settings) -> list[Settings]:
    """If the URL has several hosts, settings that reach each alone, even if it is a standby."""
    if "," not in (given := _given(settings)).get("host", ""):
        return []
    lists = {key: given[key].split(",") for key in _OF_A_HOST if "," in given.get(key, "")}
    urls = (
        make_conninfo(
            settings.database_url, target_session_attrs="any", **dict(zip(lists, own, strict=True))
        )
        for own in zip(*lists.values(), strict=True)
    )
    return [settings.model_copy(update={"database_url": url}) for url in urls]


def connect_blocking(like: LendingPool) -> psycopg.Connection[Any]:
    """For a handler's thread. It alone is not in autocommit."""
    db = connect_in_turn(cast(dict[str, Any], like.kwargs))
    try:
        if db.execute(_BACKEND_PID).fetchone() != (db.info.backend_pid,):
            db.prepare_threshold = None
        db.execute(like.reset_for(db), prepare=False)
        db.autocommit = False
    except BaseException:
        db.close()
        raise
    return db


async def is_pooled(db: Connection) -> bool:
    """Whether a pooler such as PgBouncer stands between, so that no session state lasts."""
    cursor = await db.execute(_BACKEND_PID, prepare=False)
    return await cursor.fetchone() != (db.info.backend_pid,)


def _own_session(settings: Settings, lent_to: "Consumer | None" = None) -> str:
    """Sets what fanline needs, but for what the URL has. Behind a pooler it must set nothing."""
    if lent_to and lent_to.database_defaults:
        return ""
    wanted = OWN_SETTINGS if lent_to else OWN_SETTINGS | GIVING_UP_ON_THE_HOST
    given = str(_options(settings).get("options", "")).lower()
    rows = (f"('{name}', '{v}')" for name, v in wanted.items() if name.lower() not in given)
    return f"""
        SELECT set_config(name, wanted, false) FROM (VALUES {", ".join(rows)}) own (name, wanted)
        WHERE current_setting(name, true) <> wanted AND pg_backend_pid() = %(pid)s
    """


async def _set_up(own_session: str, db: Connection) -> None:
    pid = db.info.backend_pid
    answer, *_ = await run_script(db, f"{_BACKEND_PID}; {own_session}", {"pid": pid})
    if answer != [b"%d" % pid]:
        db.prepare_threshold = None
        await db.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED if own_session else None)


@asynccontextmanager
async def connection(settings: Settings) -> AsyncIterator[Connection]:
    """One connection for a command. Losing it inside the block raises `ServerAway`."""
    db = await connect(settings)
    try:
        with explained(settings):
            yield db
    finally:
        await db.close()


@asynccontextmanager
async def pool(
    settings: Settings,
    *,
    size: int,
    writable: bool = False,
    keep_idle: bool = True,
    lent_to: "Consumer | None" = None,
) -> AsyncIterator[Pool]:
    """Opens at once, also while the server is away; it grows to `size` on demand.

    writable: refuse a session that begins read-only, since it would stay so for ever.
    keep_idle: whether connections stay open between uses.
    lent_to: its code uses the connections, so each is reset when it comes back.
    """
    own_session = _own_session(settings, lent_to)
    # The pool would log every failed attempt. Its users report an outage once.
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)
    opened = (LendingPool if lent_to else Pool)(
        connection_class=PoolConnection,
        kwargs=({"target_session_attrs": "read-write"} if writable else {}) | _options(settings),
        configure=partial(_set_up, own_session),
        min_size=1 if keep_idle and not lent_to else 0,
        max_idle=600 if keep_idle else 2,
        max_size=size,
        timeout=5,
        reconnect_timeout=2,  # Its backoff has no cap, so begin anew often.
        open=False,
    )
    if isinstance(opened, LendingPool):
        opened.own_session = own_session
    await opened.open()
    try:
        yield opened
    finally:
        await opened.close(timeout=1)


def is_away(error: BaseException) -> bool:
    """Whether a psycopg error is about the server or the connection, and not the statement."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_AWAY_SQLSTATES)


@contextmanager
def explained(settings: Settings) -> Iterator[None]:
    """Gives the psycopg errors that an operator can mend their cause and remedy."""
    try:
        yield
    except psycopg.errors.InsufficientPrivilege as error:
        raise FanlineError(
            f"PostgreSQL refused: {one_line(error.diag.message_primary)}. Grant that to the role "
            "in FANLINE_DATABASE_URL."
        ) from error
    except psycopg.errors.DiskFull as error:
        raise ServerAway(
            f"PostgreSQL's disk is full: {one_line(error.diag.message_primary)}. Make room on it."
        ) from error
    except psycopg.Error as error:
        if is_away(error):
            raise away(settings, cause_of(error)) from error
        if error.sqlstate in _GIVEN_UP_SQLSTATES:
            raise ServerAway(
                f"PostgreSQL gave up a statement: {one_line(error.diag.message_primary or error)}. "
                "Try again, or raise the role's timeouts."
            ) from error
        raise


@asynccontextmanager
async def deadline(settings: Settings, seconds: float) -> AsyncIterator[None]:
    """`explained`, for work in which a silent server counts as one that is away."""
    try:
        with explained(settings):
            async with asyncio.timeout(seconds):
                yield
    except TimeoutError as error:
        raise away(settings, f"no answer in {seconds:g} s") from error


def away(settings: Settings, cause: str) -> ServerAway:
    options = _options(settings)
    return ServerAway(
        f"Cannot reach PostgreSQL at {options.get('host', 'its socket')}:"
        f"{options.get('port', 5432)}: {one_line(cause).rstrip('.')}. "
        + connection_remedy(cause, "FANLINE_DATABASE_URL")
    )


def _given(settings: Settings) -> dict[str, Any]:
    """What the URL says. Without a host or port in it, libpq's variables name those."""
    try:
        given = conninfo_to_dict(settings.database_url)
    except psycopg.ProgrammingError:
        given = None  # libpq's message can quote the password.
    if given is None or _has_misread_password(given):
        raise UsageError(
            "FANLINE_DATABASE_URL must look like postgresql://user:password@host:port/database, "
            "with special characters in the password percent-encoded."
        )
    if "service" not in given and "PGSERVICE" not in os.environ:  # Its file outranks them.
        given = {k: v for k in _OF_A_HOST if (v := os.getenv(f"PG{k.upper()}"))} | given
    for host in str(given.get("host", "")).split(","):
        if "hostaddr" not in given and not host.startswith(("/", "@")):  # Else no resolver is used.
            check_host("DATABASE", host)
    return given


def _options(settings: Settings) -> dict[str, Any]:
    given = _given(settings)
    prepare_threshold = 5 if settings.prepare_statements else None
    return {
        **_CONNECTION_DEFAULTS,
        **(_SEVERAL_HOSTS if "," in str(given.get("host")) else {}),
        **given,
        **tls_options(given, settings.ca_file),
        "autocommit": True,
        "client_encoding": "utf8",
        "prepare_threshold": prepare_threshold,
    }


def tls_options(given: dict[str, Any], ca_file: Path | None) -> dict[str, str]:
    """libpq's `require` takes any certificate at all, so it is read as `verify-full`."""
    mode = given.get("sslmode") or os.environ.get("PGSSLMODE")
    named = given.get("sslrootcert") or ca_file or os.environ.get("PGSSLROOTCERT")
    if mode == "require" or (named and not mode):
        mode = "verify-full"
    if mode not in ("verify-ca", "verify-full"):
        return {}
    own = os.path.expanduser("~/.postgresql/root.crt")  # noqa: PTH111 - Path raises without a home.
    # psycopg's bundled OpenSSL would not find the system's file.
    default = own if os.access(own, os.R_OK) else ssl.get_default_verify_paths().cafile
    return {"sslmode": mode, "sslrootcert": str(named or default or certifi.where())}


def _has_misread_password(given: dict[str, Any]) -> bool:
    """After a bare `/` or `@` libpq takes a part of it for the address, which errors then show."""
    host, port, name = (str(given.get(key, "")) for key in ("host", "port", "dbname"))
    return "@" in host[1:] or "@" in name or bool(port.strip("0123456789,"))
