"""HTTP/1.1 for every provider but APNs, and the URL guard where it connects.

It is aiohttp and not httpx, whose pool does work for every connection on every request.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from fanline.consumers.push.replies import NoReply, Reply
from fanline.consumers.push.settings import PushSettings
from fanline.producers.url_guard import Allowlist, check_addresses, check_url

MAX_REPLY_BYTES = 16 * 1024


def system_lookup(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class GuardedResolver(AbstractResolver):
    """Resolves once and checks every answer. The client connects to these and to no others."""

    def __init__(self, allowlist: Allowlist, *, secure: bool) -> None:
        self._allowlist = allowlist
        self._secure = secure
        # The loop has so few threads that a couple of silent name servers would stall all names.
        self._threads = ThreadPoolExecutor(64, thread_name_prefix="lookup")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        loop = asyncio.get_running_loop()
        addresses = await loop.run_in_executor(self._threads, system_lookup, host)
        check_addresses(host, port, addresses, self._allowlist, secure=self._secure)
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in addresses
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Transport(AsyncExitStack):
    """Follows no redirect, keeps no cookie, and ignores proxy variables. Leaving it closes it."""

    def __init__(self, settings: PushSettings) -> None:
        super().__init__()
        self.allowlist = Allowlist.load()
        self._timeout = settings.push_timeout
        tls = settings.tls_context()
        # Apart, so that no connection or lookup that one rule allowed is reused under another.
        self._plain = self._session(tls, GuardedResolver(self.allowlist, secure=False))
        self._secure = self._session(tls, GuardedResolver(self.allowlist, secure=True))
        self._unguarded = self._session(tls, aiohttp.ThreadedResolver())

    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, *, guarded: bool = True
    ) -> Reply:
        """Raises `NoReply` and `ForbiddenUrl`. Only the operator's own URLs go unguarded."""
        session, response, content = self._unguarded, None, b""
        if guarded:
            url = check_url(url, self.allowlist).url  # A literal address meets no resolver.
            session = self._secure if url.startswith("https:") else self._plain
        try:
            async with asyncio.timeout(self._timeout):
                target = URL(url, encoded=True)
                sending = session.post(target, headers=headers, data=body, allow_redirects=False)
                async with sending as response:
                    while part := await response.content.read(MAX_REPLY_BYTES - len(content)):
                        content += part
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if response is None:  # Otherwise the status stands, whatever became of the body.
                raise NoReply(self._describe(error)) from None  # Its own text can quote the URL.
        assert response is not None
        return Reply(response.status, response.headers, content)

    def _session(self, tls: ssl.SSLContext, resolver: AbstractResolver) -> aiohttp.ClientSession:
        # `Destinations` limits the open requests. Idle connections go soon, as hosts can be many.
        connector = aiohttp.TCPConnector(ssl=tls, resolver=resolver, limit=0, keepalive_timeout=4)
        session = aiohttp.ClientSession(
            connector=connector,
            headers={"user-agent": "fanline", "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            trust_env=False,
        )
        self.push_async_callback(resolver.close)
        self.push_async_callback(session.close)
        return session

    def _describe(self, error: Exception) -> str:
        match error:
            case aiohttp.ClientConnectorCertificateError():
                return "its certificate is not trusted"
            case aiohttp.ClientSSLError():
                return "the TLS handshake failed"
            case aiohttp.ClientConnectorDNSError():
                return "its name does not resolve"
            case TimeoutError():
                return f"no answer in {self._timeout:g} s"
            case OSError(errno=int(number)):
                return os.strerror(number).lower()
            case _:
                return f"no valid HTTP reply ({type(error).__name__})"
