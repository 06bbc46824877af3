"""Reads RabbitMQ's HTTP API, for what AMQP cannot see: bindings, policies and lists of names.

It uses the standard library, so that the relay and the workers need not load an HTTP client.
"""

import asyncio
import base64
import http.client
import ssl
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import msgspec

from fanline import tls
from fanline.amqp.connection import parameters_for
from fanline.errors import FanlineError
from fanline.settings import Settings
from fanline.text import one_line
from fanline.topology.layout import Binding, Exchange, Queue

NO_API = "FANLINE_MANAGEMENT_URL is not set. Set it to the address of RabbitMQ's HTTP API."

# An AMQP scheme's default port, and the management API that goes with it. TLS stays TLS.
_DEFAULTS = {"amqp": (5672, "http", 15672), "amqps": (5671, "https", 15671)}
_HTTP_PORTS = {"http": 80, "https": 443}
_CONNECT_SECONDS = 2
_ANSWER_SECONDS = 10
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
        self._urls = management_urls(settings)
        self._amqp = urlsplit(settings.amqp_urls[0])

    def path(self, collection: str, *names: str) -> str:
        """Of something in the virtual host."""
        return "/".join([collection, *(quote(name, safe="") for name in (self.vhost, *names))])

    async def get(self, path: str) -> Any:
        return (await self.get_many([path]))[0]

    async def get_many(self, paths: Sequence[str]) -> list[Any]:
        """From the first node that answers, on one connection."""
        failure = NoAnswer(NO_API)
        for url in self._urls:
            try:
                return await asyncio.to_thread(self._fetch, url, paths)
            except NoAnswer as error:
                failure = error
        raise failure

    async def listing(self, collection: str) -> dict[str, dict[str, Any]]:
        """The queues, exchanges, policies or operator-policies by name."""
        # Without statistics the answer is current, and has the effective policies.
        rows = await self.get(self.path(collection) + "?disable_stats=true")
        return {row["name"]: row for row in rows}

    async def describe(self, thing: Exchange | Queue) -> dict[str, Any]:
        """A classic queue's message counts are current. A quorum queue's are seconds old."""
        path = self.path(f"{thing.noun}s", thing.name)
        return dict(await self.get(path + "?disable_stats=true&enable_queue_totals=true"))

    async def bindings_from(self, exchanges: Iterable[str]) -> list[Binding]:
        """The exchanges must exist."""
        return await self._bindings(
            [self.path("exchanges", name, "bindings", "source") for name in exchanges]
        )

    async def all_bindings(self) -> list[Binding]:
        """With the one that each queue has to the default exchange."""
        return list(map(_binding, await self.get(self.path("bindings"))))

    async def bindings_of(self, thing: Exchange | Queue) -> list[Binding]:
        path = self.path(f"{thing.noun}s", thing.name, "bindings")
        ends = ["/source", "/destination"] if isinstance(thing, Exchange) else [""]
        return await self._bindings([path + end for end in ends])

    async def _bindings(self, paths: Sequence[str]) -> list[Binding]:
        rows = [row for listed in await self.get_many(paths) for row in listed]
        # The default exchange's are implicit.
        return [_binding(row) for row in rows if row["source"]]

    def _fetch(self, url: str, paths: Sequence[str]) -> list[Any]:
        try:
            base = urlsplit(url)
            connection = self._connection(base)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise NoAnswer(
                "FANLINE_MANAGEMENT_URL must look like http://user:password@host:15672."
            ) from None
        try:
            if time.monotonic() < _silent_until.get(url, 0):
                raise ConnectionError("no answer")
            with closing(connection):
                connection.connect()
                connection.sock.settimeout(_ANSWER_SECONDS)
                return [self._request(connection, base, path) for path in paths]
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, TimeoutError):
                _silent_until[url] = time.monotonic() + _REST_AFTER_SILENCE_SECONDS
            remedy = "Check FANLINE_MANAGEMENT_URL."
            if isinstance(error, ssl.SSLCertVerificationError):
                remedy = tls.remedy(error, "FANLINE_MANAGEMENT_URL")
            raise NoAnswer(
                f"Cannot read RabbitMQ's HTTP API at {connection.host}:{connection.port}: "
                f"{one_line(error).rstrip('.')}. {remedy}"
            ) from error

    def _connection(self, base: SplitResult) -> http.client.HTTPConnection:
        usual_port = _HTTP_PORTS[base.scheme]
        address = (base.hostname or "", base.port or usual_port)
        if base.scheme == "http":
            return http.client.HTTPConnection(*address, timeout=_CONNECT_SECONDS)
        return http.client.HTTPSConnection(
            *address, timeout=_CONNECT_SECONDS, context=self._tls_context()
        )

    def _tls_context(self) -> ssl.SSLContext:
        """The authorities and the client certificate of the AMQP URL serve its broker's API too."""
        if amqps := parameters_for(self._settings, self._settings.amqp_urls[0]).ssl_options:
            context = amqps.context
        else:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if self._settings.ca_file:
                context.load_verify_locations(self._settings.ca_file)
        context.load_default_certs()
        return context

    def _request(self, connection: http.client.HTTPConnection, base: SplitResult, path: str) -> Any:
        login = base if base.username else self._amqp
        secret = f"{unquote(login.username or 'guest')}:{unquote(login.password or 'guest')}"
        connection.request(
            "GET",
            f"{base.path.rstrip('/').removesuffix('/api')}/api/{path}",
            headers={"Authorization": f"Basic {base64.b64encode(secret.encode()).decode()}"},
        )
        response = connection.getresponse()
        body = response.read(_MAX_ANSWER_BYTES + 1)
        if response.status == http.client.UNAUTHORIZED:
            raise ValueError("it refuses the password, or the user lacks the tag `monitoring`")
        failed_check = response.status == 503 and path.startswith("health/")
        if response.status != http.client.OK and not failed_check:
            raise ValueError(f"HTTP {response.status} for /api/{path.partition('?')[0]}")
        if len(body) > _MAX_ANSWER_BYTES:
            raise ValueError(f"its answer is above {_MAX_ANSWER_BYTES:,} bytes")
        try:
            return msgspec.json.decode(body, type=list[dict[str, Any]] | dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("its answer is not RabbitMQ's JSON") from None


def _binding(row: dict[str, Any]) -> Binding:
    to_exchange, arguments = row["destination_type"] == "exchange", row["arguments"] or {}
    return Binding(row["source"], row["destination"], to_exchange, row["routing_key"], arguments)
