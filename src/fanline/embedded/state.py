"""A home's ports and passwords: chosen once, and readable by the owner only."""

import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fanline.embedded.ports import LOOPBACK

USER = "fanline"
DATABASE = "fanline"
Port = Annotated[int, Meta(gt=0, lt=65_536)]
Secret = Annotated[str, Meta(pattern=r"^[A-Za-z0-9]+\Z")]
"""It needs no quoting in a URL, a shell or a configuration file."""


@dataclass(frozen=True, repr=False)
class Urls:
    database: str
    amqp: str
    redis: str
    management: str


@dataclass(frozen=True, repr=False)
class State:
    """The content of `servers.json`."""

    postgres_port: Port
    amqp_port: Port
    management_port: Port
    distribution_port: Port
    epmd_port: Port
    redis_port: Port
    postgres_password: Secret
    rabbitmq_password: Secret
    redis_password: Secret
    erlang_cookie: Secret

    @property
    def urls(self) -> Urls:
        postgres = f"{USER}:{self.postgres_password}@{LOOPBACK}:{self.postgres_port}"
        rabbitmq = f"{USER}:{self.rabbitmq_password}@{LOOPBACK}"
        return Urls(
            # The mode is spelled out, or a PGSSLMODE meant for another server would apply.
            database=f"postgresql://{postgres}/{DATABASE}?sslmode=disable",
            amqp=f"amqp://{rabbitmq}:{self.amqp_port}/%2F",
            redis=f"redis://:{self.redis_password}@{LOOPBACK}:{self.redis_port}/0",
            management=f"http://{rabbitmq}:{self.management_port}",
        )


def new_secret() -> Secret:
    return secrets.token_hex(20)


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step, with one that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(descriptor)
    Path(draft).replace(path)
