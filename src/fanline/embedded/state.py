"""A home's ports and passwords: chosen once, and readable by the owner only."""

import json
import os
import secrets
import tempfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

from fanline.embedded.ports import LOOPBACK, free_ports
from fanline.errors import FanlineError

USER = "fanline"
DATABASE = "fanline"


@dataclass(frozen=True, repr=False)
class Urls:
    database: str
    amqp: str
    redis: str
    management: str


def new_secret() -> str:
    """Hexadecimal, so it needs no quoting in a URL, a shell or a configuration file."""
    return secrets.token_hex(20)


@dataclass(frozen=True, repr=False)
class State:
    postgres_port: int
    amqp_port: int
    management_port: int
    distribution_port: int
    epmd_port: int
    redis_port: int
    postgres_password: str = field(default_factory=new_secret)
    rabbitmq_password: str = field(default_factory=new_secret)
    redis_password: str = field(default_factory=new_secret)
    erlang_cookie: str = field(default_factory=new_secret)

    @classmethod
    def create(cls, path: Path) -> Self:
        postgres, amqp, management, distribution, epmd, redis = free_ports(6)
        state = cls(postgres, amqp, management, distribution, epmd, redis)
        write_private(path, json.dumps(asdict(state), indent=2) + "\n")
        return state

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            values = {entry.name: saved[entry.name] for entry in fields(cls)}
            for name, value in values.items():
                if not _is_valid(name, value):
                    raise ValueError(f"bad {name}")
        except (ValueError, LookupError, TypeError) as error:
            raise FanlineError(
                f"{path} is damaged ({error}). Mend it, or set FANLINE_HOME to a new directory."
            ) from error
        return cls(**values)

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


def _is_valid(name: str, value: object) -> bool:
    if name.endswith("_port"):
        return isinstance(value, int) and 0 < value < 65_536
    return isinstance(value, str) and value.isascii() and value.isalnum()


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step, with one that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(descriptor)
    Path(draft).replace(path)
