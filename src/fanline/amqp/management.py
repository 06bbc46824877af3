"""Reads RabbitMQ's HTTP API, for what AMQP cannot see: bindings, policies and lists of names."""

import asyncio
import ssl
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

import msgspec

from fanline.amqp.entities import Binding, Entity, Exchange
from fanline.amqp.transport import parameters_for
from fanline.errors import FanlineError, connection_remedy
from fanline.settings import Settings
from fanline.text import one_line

if TYPE_CHECKING:
    import httpx

NO_API = "FANLINE_MANAGEMENT_URL is not set. Set it to the address of RabbitMQ's HTTP API."
CONNECT_SECONDS = 2
ANSWER_SECONDS = 10

# An AMQP scheme's default port, and the management API that goes with it. TLS stays TLS.
_DEFAULTS = {"amqp": (5672, "http", 15672), "amqps": (5671, "https", 15671)}
_MAX_ANSWER_BYTES = 16 * 1024 * 1024
# An address that a firewall swallows must not slow every reconnect.
_REST_AFTER_SILENCE_SECONDS = 60
_silent_until: dict[str, float] = {}


class NoAnswer(FanlineError):
    """The API is away or refuses. Callers go on with what AMQP can tell them."""


def management_urls(settings: Settings) -> list[str]:
    """Where to ask, with credentials. Only a broker on its default port is guessed at."""
    if settings.management_url:
        return [settings.management_url]
    urls = []
    for node in map(urlsplit, settings.amqp_urls):
        amqp_port, scheme, port = _DEFAULTS[node.scheme]
        if node.port in (None, amqp_port):
            login, at, _ = node.netloc.rpartition("@")
            host = node.hostname or "localhost"
            urls.append(f"{scheme}://{login}{at}{f'[{host}]' if ':' in host else host}:{port}")
    return urls


def virtual_host(settings: Settings) -> str:
    return unquote(urlsplit(settings.amqp_urls[0]).path[1:].partition("/")[0]) or "/"


class Management:
    def __init__(self, settings: Settings) -> None:
        self.vhost = virtual_host(settings)
        self._settings = settings

    async def get(self, path: str) -> Any:
        return (await self._get_many([path]))[0]

    async def listing(self, collection: str) -> dict[str, dict[str, Any]]:
        """The queues, exchanges, policies or operator-policies by name."""
        # Without statistics the answer is current, and has the effective policies.
        rows = await self.get(self._path(collection) + "?disable_stats=true")
        return {row["name"]: row for row in rows}

    async def describe(self, entity: Entity) -> Any:
        """A classic queue's message counts are current. A quorum queue's are seconds old."""
        path = self._path(f"{entity.noun}s", entity.name)
        return await self.get(path + "?disable_stats=true&enable_queue_totals=true")

    async def all_bindings(self) -> list[Binding]:
        """With the one that each queue has to the default exchange."""
        return await self._bindings([self._path("bindings")])

    async def bindings_from(self, exchanges: Iterable[str]) -> list[Binding]:
        """The exchanges must exist."""
        paths = [self._path("exchanges", name, "bindings", "source") for name in exchanges]
        return await self._bindings(paths)

    async def bindings_of(self, entity: Entity) -> list[Binding]:
        """Without the default exchange's, which is implicit."""
        path = self._path(f"{entity.noun}s", entity.name, "bindings")
        ends = ["/source", "/destination"] if isinstance(entity, Exchange) else [""]
        return [each for each in await self._bindings([path + end for end in ends]) if each.source]

    def _path(self, collection: str, *names: str) -> str:
        return "/".join([collection, *(quote(name, safe="") for name in (self.vhost, *names))])

    async def _bindings(self, paths: Sequence[str]) -> list[Binding]:
        return [_binding(row) for rows in await self._get_many(paths) for row in rows]

    async def _get_many(self, paths: Sequence[str]) -> list[Any]:
        """From the first node that answers, on one connection."""
        failure = NoAnswer(NO_API)
        for url in management_urls(self._settings):
            try:
                return await asyncio.to_thread(self._fetch, url, paths)
            except NoAnswer as error:
                failure = error
        raise failure

    def _fetch(self, url: str, paths: Sequence[str]) -> list[Any]:
        import httpx  # Here, so that only a process that asks the API pays for it.

        try:
            base = httpx.URL(url)
            address = f"{base.host}:{base.port or {'http': 80, 'https': 443}[base.scheme]}"
        except (httpx.InvalidURL, KeyError, ValueError):
            address = ""
        if not address or base.scheme not in ("http", "https"):
            raise NoAnswer("FANLINE_MANAGEMENT_URL must look like http://user:password@host:15672.")
        login = urlsplit(url if base.username else self._settings.amqp_urls[0])
        root = base.path.rstrip("/").removesuffix("/api")
        try:
            if time.monotonic() < _silent_until.get(url, 0):
                raise ConnectionError("no answer")
            with httpx.Client(
                base_url=base.copy_with(userinfo=b"", path=f"{root}/api", query=None),
                auth=(unquote(login.username or "guest"), unquote(login.password or "guest")),
                verify=base.scheme == "https" and self._tls_context(),
                timeout=httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS),
                headers={"Accept-Encoding": "identity"},
                trust_env=False,
            ) as client:
                return [_request(client, path) for path in paths]
        except (httpx.HTTPError, OSError, ValueError) as error:
            if isinstance(error, httpx.TimeoutException):
                _silent_until[url] = time.monotonic() + _REST_AFTER_SILENCE_SECONDS
            cause, remedy = one_line(error).rstrip("."), "Check FANLINE_MANAGEMENT_URL."
            if "certificate" in cause:
                remedy = connection_remedy(cause, "FANLINE_MANAGEMENT_URL")
            message = f"Cannot read RabbitMQ's HTTP API at {address}: {cause}. {remedy}"
            raise NoAnswer(message) from error

    def _tls_context(self) -> ssl.SSLContext:
        """The authorities and the client certificate of the AMQP URL serve its broker's API too."""
        amqps = parameters_for(self._settings, self._settings.amqp_urls[0]).ssl_options
        context = (
            amqps.context if amqps else ssl.create_default_context(cafile=self._settings.ca_file)
        )
        context.load_default_certs()
        return context


def _request(client: "httpx.Client", path: str) -> Any:
    with client.stream("GET", path) as response:
        status, body = response.status_code, bytearray()
        if status == 401:
            raise ValueError("it refuses the password, or the user lacks the tag `monitoring`")
        if status != 200 and not (status == 503 and path.startswith("health/")):
            raise ValueError(f"HTTP {status} for /api/{path.partition('?')[0]}")
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > _MAX_ANSWER_BYTES:
                raise ValueError(f"its answer is above {_MAX_ANSWER_BYTES:,} bytes")
    try:
        return msgspec.json.decode(body, type=list[dict[str, Any]] | dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("its answer is not RabbitMQ's JSON") from None


def _binding(row: dict[str, Any]) -> Binding:
    to_exchange, arguments = row["destination_type"] == "exchange", row["arguments"] or {}
    return Binding(row["source"], row["destination"], to_exchange, row["routing_key"], arguments)
