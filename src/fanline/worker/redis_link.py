"""The way to Redis: one server, a cluster, or the primary that Sentinel names."""

from collections.abc import Iterable, Sequence
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import hiredis
import redis.asyncio
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisClusterException, RedisError

from fanline.settings import Settings

FAILURES = (RedisError, RedisClusterException)
_OPTIONS: dict[str, Any] = {"socket_timeout": 2, "socket_connect_timeout": 2}
_SENTINEL_PORT = 26379


class RedisLink:
    """It connects on first use, since only the server can say whether it is part of a cluster."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: Any = None
        self._opened: list[Any] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in self._opened:
            await client.aclose()

    async def client(self) -> Any:
        if self._client is None:
            url = self._settings.redis_client_url
            if not self._opened:
                is_sentinel = urlsplit(url).scheme.endswith("+sentinel")
                single = None if is_sentinel else redis.asyncio.Redis.from_url(url, **_OPTIONS)
                self._opened = [single] if single else _through_sentinels(url)
            if await _is_in_cluster(self._opened[0]) and self._client is None:
                self._client = redis.asyncio.RedisCluster.from_url(url, **_OPTIONS)
                self._opened.append(self._client)
            self._client = self._client or self._opened[0]
        return self._client

    async def keys(self, kind: str, consumer: str, ids: Iterable[str]) -> list[str]:
        """On a cluster the consumer is a hash tag, so that one script can take a whole batch."""
        in_cluster = isinstance(await self.client(), redis.asyncio.RedisCluster)
        start = f"{self._settings.prefix}{kind}:{f'{{{consumer}}}' if in_cluster else consumer}:"
        return [start + event_id for event_id in ids]

    async def run(
        self, script: str, kind: str, consumer: str, ids: Sequence[str], *arguments: str | int
    ) -> Any:
        keys = await self.keys(kind, consumer, ids)
        command: Any = ("EVAL", script, len(keys), *keys, *arguments)
        if isinstance(self._client, redis.asyncio.RedisCluster):
            return await self._client.execute_command(*command)
        # The client would encode each key in Python, which costs a tenth of a light event.
        connection = await (pool := self._client.connection_pool).get_connection()
        try:
            await connection.send_packed_command(hiredis.pack_command(command))
            return await connection.read_response()
        finally:
            await pool.release(connection)


async def _is_in_cluster(client: Any) -> bool:
    try:
        await client.execute_command("CLUSTER", "SLOTS")
    except redis.ResponseError:  # It is switched off, or withheld.
        return False
    return True


def _through_sentinels(url: str) -> list[Any]:
    """The primary's client, and then those of the sentinels."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path[1:].partition("/")
    plain = parts._replace(scheme=parts.scheme.removesuffix("+sentinel"), path=f"/{database}")
    options: dict[str, Any] = {**parse_url(plain._replace(netloc=f"{login}{at}primary").geturl())}
    for own in ("host", "connection_class", "sentinel_password"):
        options.pop(own, None)
    options = _OPTIONS | options | {"ssl": plain.scheme == "rediss"}
    of_sentinels = {k: v for k, v in options.items() if k not in ("db", "username", "password")}
    of_sentinels["password"] = dict(parse_qsl(parts.query)).get("sentinel_password")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinel: Any = redis.asyncio.Sentinel(
        [(each.hostname or "", each.port or _SENTINEL_PORT) for each in addresses],
        sentinel_kwargs=of_sentinels | {"retry": None},
        **options,
    )
    return [sentinel.master_for(unquote(service)), *sentinel.sentinels]
