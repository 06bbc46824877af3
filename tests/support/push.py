"""A loopback server to send pushes to, and a way to run the push consumer's steps by hand."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
from hypercorn.asyncio import serve
from hypercorn.config import Config
from psycopg.types.json import Jsonb

from fanline import Event
from fanline.consumers.push import push
from fanline.consumers.push.providers import check_device
from fanline.producers.url_guard import Allowlist

AUTHOR = 1


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    http_version: str

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Answer:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class Receiver:
    """Records requests, and answers each with `answer`: an Answer, or a function of the request."""

    def __init__(self, port, scheme):
        self.port = port
        self.url = f"{scheme}://127.0.0.1:{port}"
        self.requests = []
        self.answer = Answer()
        self.answering = asyncio.Event()
        self.answering.set()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        request = Request(scope["path"], headers, body, scope["http_version"])
        self.requests.append(request)
        await self.answering.wait()
        answer = self.answer(request) if callable(self.answer) else self.answer
        content = (
            answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        )
        lines = [(name.encode(), value.encode()) for name, value in answer.headers.items()]
        await send({"type": "http.response.start", "status": answer.status, "headers": lines})
        await send({"type": "http.response.body", "body": content})


@asynccontextmanager
async def receiving(certificate=None):
    """With a certificate's file it speaks TLS, and HTTP/2 to whoever asks for it."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    receiver = Receiver(listener.getsockname()[1], "https" if certificate else "http")
    config = Config.from_mapping(
        bind=[f"fd://{listener.detach()}"], backlog=1024, graceful_timeout=1, errorlog=None
    )
    if certificate:
        config.certfile = config.keyfile = str(certificate)
    stop = asyncio.Event()
    serving = asyncio.create_task(serve(receiver, config, shutdown_trigger=stop.wait))
    try:
        yield receiver
    finally:
        receiver.answering.set()
        stop.set()
        await asyncio.gather(serving, return_exceptions=True)


class World:
    """Rows for the push consumer to read, and its transactional steps without a broker."""

    def __init__(self, db):
        self.db = db
        self._posts = 0

    async def rows(self, query, parameters=None):
        cursor = await self.db.execute(query, parameters)
        return await cursor.fetchall() if cursor.description is not None else []

    async def follow(self, *followers):
        await self.rows(
            "INSERT INTO fanline.follows (follower_id, followee_id) "
            "SELECT unnest(%s::bigint[]), %s ON CONFLICT DO NOTHING",
            [list(followers), AUTHOR],
        )

    async def device(self, user, provider, address, **options):
        """Of a follower of AUTHOR. Returns its id."""
        allowed = Allowlist.of(["127.0.0.0/8"])
        _, address, options = check_device(provider, address, options, allowed)
        await self.follow(user)
        ((device,),) = await self.rows(
            "INSERT INTO fanline.devices (user_id, provider, address, options) "
            "VALUES (%s, %s, %s, %s) RETURNING id",
            [user, provider, address, Jsonb(options)],
        )
        return device

    async def post(self, body="hello", *, vip=False):
        """Stores a post by AUTHOR and plans its first chunk. Returns its id."""
        self._posts += 1
        await self.rows(
            "INSERT INTO fanline.posts (id, author_id, body) VALUES (%s, %s, %s)",
            [self._posts, AUTHOR, body],
        )
        await self.handle("post.created", {"post_id": str(self._posts)}, vip=vip)
        return self._posts

    async def handle(self, event_type, *payloads, vip=False):
        handler = push.handlers[event_type]
        decoded = [handler.decode(msgspec.Raw(json.dumps(payload))) for payload in payloads]
        events = [Event(repr(d), event_type, datetime.now(UTC), d, vip=vip) for d in decoded]
        async with self.db.transaction():
            await handler.function(events, self.db)

    async def take(self, event_type):
        """Removes the events of this type from the outbox, and returns their payloads."""
        query = "DELETE FROM fanline.outbox WHERE event_type = %s RETURNING payload"
        return [payload for (payload,) in await self.rows(query, [event_type])]

    async def states(self):
        query = """
            SELECT coalesce(reason, state) FROM fanline.push_deliveries ORDER BY post_id, device_id
        """
        return [state for (state,) in await self.rows(query)]

    async def disabled(self):
        query = "SELECT id FROM fanline.devices WHERE disabled_at IS NOT NULL ORDER BY id"
        return [device for (device,) in await self.rows(query)]
