"""The servers, proxies and processes of a run."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

from fanline.embedded import Embedded
from fanline.embedded.ports import free_ports
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings
from tests.chaos.dependencies import Mail, Payments, Stock
from tests.chaos.proxy import Proxy
from tests.chaos.services import Services
from tests.support.pipeline import Pipeline

_HERE = Path(__file__).parent
APP = (
    "timeline",
    "analytics",
    *(str(_HERE / f"{name}.py") for name in ("app", "billing", "orders")),
)
RETRY_DELAYS = ("200ms", "400ms", "800ms", "2s")


class Stage:
    """`pipeline` reaches the servers directly; the processes go through the proxies."""

    def __init__(self, servers, pipeline, proxies):
        self.servers, self.pipeline, self.proxies = servers, pipeline, proxies
        self.payments, self.mail, self.stock = Payments(), Mail(), Stock(pipeline)
        self.outages = {}
        """For each dependency, the task of its latest one."""
        (self.http_port,) = free_ports(1)
        self.commands = {
            "relay 1": ["relay"],
            "relay 2": ["relay"],
            "ledger 1": ["consume", "ledger"],
            "ledger 2": ["consume", "ledger"],
            "mailer 1": ["consume", "mailer"],
            "mailer 2": ["consume", "mailer"],
            "billing 1": ["consume", "billing"],
            "billing 2": ["consume", "billing"],
            "orders 1": ["consume", "orders"],
            "orders 2": ["consume", "orders"],
            "timeline": ["consume", "timeline"],
            "analytics": ["consume", "analytics"],
            "archiver": ["dlq", "archive"],
            "scheduler": ["scheduler"],
            "serve": ["serve", "--port", str(self.http_port)],
        }
        self.services = Services(pipeline)
        self.commands |= self.services.commands
        self.processes = {}
        self.killed = set()
        self.gave_up = []
        """Processes that had been running and then ended by themselves."""

    @property
    def roles(self):
        """The processes' names, by what they do."""
        roles = defaultdict(list)
        for name in self.commands:
            roles[name.split()[0]].append(name)
        return roles

    async def keep_processes_running(self):
        while True:
            for name, command in self.commands.items():
                process = self.processes.get(name)
                if process is None or not process.running:
                    # One that meets an outage as it starts is right to exit, in one line.
                    if process and process not in self.killed and '"event"' in process.log:
                        self.gave_up.append(f"{name}: {process.log[-1500:]}")
                    role, services = name.split()[0], self.services
                    own = services.environment(role) if role in services.pipelines else {}
                    self.processes[name] = self.pipeline.start(*command, **own)
            await asyncio.sleep(0.5)

    def kill(self, name):
        self.killed.add(self.processes[name])
        self.processes[name].kill()


@asynccontextmanager
async def set_up(stack, directory, *, bug):
    servers = stack.enter_context(Embedded.throwaway())
    pipeline = Pipeline(on_embedded(Settings.model_construct(), servers), directory)
    pipeline.configure(app=APP, retry_delays=RETRY_DELAYS)
    await pipeline.cli("migrate")
    await pipeline.cli("topology", "declare")
    await pipeline.rows(
        "CREATE TABLE effects (event_id text); CREATE TABLE reserved (event_id text); "
        "CREATE TABLE commits (id text); CREATE TABLE turns (key text PRIMARY KEY, n integer); "
        "CREATE TABLE steps (at serial, key text, n integer, is_external boolean)"
    )

    proxies = {"postgres": [], "rabbitmq": [], "redis": []}

    async def proxied(server, *urls):
        proxies[server] += [Proxy() for _ in urls]
        return ",".join(
            [await p.in_front_of(u) for p, u in zip(proxies[server], urls, strict=True)]
        )

    direct = pipeline.settings
    urls = {
        "database_url": await proxied("postgres", direct.database_url),
        "amqp_url": await proxied("rabbitmq", *direct.amqp_urls),
        "redis_url": await proxied("redis", direct.redis_url),
    }
    stage = Stage(servers, pipeline, proxies)
    await stage.services.set_up()
    for server in (stage.payments, stage.mail):
        await server.listen()
    pipeline.extra_environment = as_environment(direct.model_copy(update=urls)) | {
        "CHAOS_BUG": bug,
        "CHAOS_HTTP_PORT": str(stage.payments.port),
        "CHAOS_SMTP_PORT": str(stage.mail.port),
    }
    try:
        yield stage
    finally:
        for process in pipeline.processes:
            process.kill()
        stage.payments.close()
        stage.mail.close()
        for group in proxies.values():
            for proxy in group:
                proxy.close()
