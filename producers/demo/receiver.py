"""Stands in for the users' webhooks: verifies each push, keeps count, and fails a few."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from fanline.producers.demo.plan import Plan, Tally, mark, text_of


class Receiver:
    def __init__(self, plan: Plan) -> None:
        self.address = ""
        """Its host and port, while it listens."""
        self.tally = Tally(plan.graph.users)
        self.received = 0
        self.forged = 0
        """Pushes with a wrong signature, or that say something other than the post."""
        self._plan = plan
        self._devices: dict[str, tuple[int, Webhook]] = {}
        self._flaky = set(plan.flaky_pushes)
        self._doomed = set(plan.doomed_pushes)

    def url_of(self, user: int) -> str:
        return f"http://{self.address}/{user}"

    def expect(self, user: int, secret: str) -> None:
        self._devices[f"/{user}"] = (user, Webhook(secret))

    def mend(self) -> None:
        self._doomed.clear()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener, backlog=1024).start()
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
            yield
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.path not in self._devices:
            return web.Response(status=404)
        user, webhook = self._devices[request.path]
        try:
            push = webhook.verify(await request.read(), dict(request.headers))
            post_id = int(push["post_id"])
            told = (int(push["author_id"]), int(push["user_id"]), push["body"])
            true = (self._plan.author_id(post_id), self._plan.graph.ids[user], text_of(post_id))
        except ConnectionError:  # The sender has gone, and will try again.
            return web.Response(status=400)
        except (WebhookVerificationError, ValueError, LookupError):
            self.forged += 1
            return web.Response(status=401)
        if (post_id, user) in self._flaky or (post_id, user) in self._doomed:
            self._flaky.discard((post_id, user))
            return web.Response(status=500)
        self.forged += told != true
        self.received += 1
        self.tally.add(user, 1, mark(post_id))  # A repeat counts again, and so fails the check.
        return web.Response(status=204)
