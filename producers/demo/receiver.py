"""Stands in for the users' webhooks: verifies each push, keeps count, and fails a few."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fanline.consumers.push.providers.webhook import signature
from fanline.producers.demo.plan import Plan, Tally, checksum, text_of


class Receiver:
    def __init__(self, plan: Plan) -> None:
        self.secrets: dict[int, str] = {}
        """Each user's. The path of a user's webhook is the user's id."""
        self.tally = Tally()
        self.received = 0
        self.forged = 0
        """Pushes with a wrong signature, or that say something other than the post."""
        self.doomed = set(plan.doomed_pushes)
        self._flaky = set(plan.flaky_pushes)
        self._plan = plan

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yields its host and port."""
        config = uvicorn.Config(self, ws="none", lifespan="off", log_config=None, access_log=False)
        config.load()
        # Not `serve`, which would take over the process's signals.
        server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        server.lifespan = config.lifespan_class(config)
        await server.startup([listener])
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            await server.shutdown([listener])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):  # The sender will try again.
            status = self._answer(request, await request.body())
            await Response(status_code=status)(scope, receive, send)

    def _answer(self, request: Request, body: bytes) -> int:
        path = request.scope["path"][1:]
        if not path.isdecimal() or (user := int(path)) not in self.secrets:
            return 404
        signed = [request.headers.get(f"webhook-{name}", "") for name in ("id", "timestamp")]
        right = signature(self.secrets[user], signed[0], signed[1], body)
        if request.headers.get("webhook-signature") != right:
            self.forged += 1
            return 401
        post_id = int((push := json.loads(body))["post_id"])
        if (post_id, user) in self._flaky or (post_id, user) in self.doomed:
            self._flaky.discard((post_id, user))
            return 500
        told = (int(push["author_id"]), int(push["user_id"]), push["body"])
        self.forged += told != (self._plan.author(post_id), user, text_of(post_id))
        self.received += 1
        self.tally.add(user, 1, checksum(post_id))  # A repeat counts again, and fails the check.
        return 204
