"""Gives each test a database, a virtual host and a Redis database of its own."""

import asyncio
import secrets
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import httpx
import psycopg
import redis

from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.settings import Settings


def with_path(url, path):
    return urlsplit(url)._replace(path=f"/{path}").geturl()


def fresh_name():
    return f"test_{secrets.token_hex(6)}"


@contextmanager
def new_database(urls, template="template0"):
    """Yields its URL."""
    name = fresh_name()
    with psycopg.connect(urls.database, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield with_path(urls.database, name)
    finally:
        with psycopg.connect(urls.database, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def migrated_template(urls):
    """Yields the name of a database to copy, which is quicker than migrating for each test."""

    async def apply(url):
        async with database.connection(Settings.model_construct(database_url=url)) as db:
            await migrate(db)

    with new_database(urls) as url:
        # Not asyncio.run, which would unset the loop of the test that asked first.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(apply(url))
        loop.close()
        yield urlsplit(url).path[1:]


@contextmanager
def new_vhost(urls):
    name = fresh_name()
    with httpx.Client(base_url=urls.management, timeout=60, trust_env=False, verify=False) as api:
        api.put(f"/api/vhosts/{name}", json={}).raise_for_status()
        try:
            yield with_path(urls.amqp, name)
        finally:
            with suppress(httpx.RemoteProtocolError):  # It closes a connection that sat idle.
                api.delete(f"/api/vhosts/{name}")


@contextmanager
def new_redis_database(urls):
    with redis.Redis.from_url(with_path(urls.redis, 0)) as registry:
        number = next(n for n in range(1, 64) if registry.set(f"taken:{n}", 1, nx=True, ex=900))
    url = with_path(urls.redis, number)
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    try:
        yield url
    finally:
        with redis.Redis.from_url(with_path(urls.redis, 0)) as registry:
            registry.delete(f"taken:{number}")
