"""PostgreSQL, RabbitMQ and Redis through testcontainers, published on loopback only."""

import os
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fanline.embedded import Urls
from fanline.embedded.ports import LOOPBACK
from fanline.embedded.state import DATABASE, USER, new_secret

IMAGES = {
    "postgres": "postgres:18.1",
    "rabbitmq": "rabbitmq:4.3.5-management",
    "redis": "redis:8.2",
}
"""The same as in docker-compose.yml, and overridden by the same variables."""


@dataclass(frozen=True)
class Containers:
    urls: Urls


def image_variable(name):
    return f"FANLINE_{name.upper()}_IMAGE"


def image(name):
    return os.environ.get(image_variable(name)) or IMAGES[name]


@contextmanager
def started():
    password = new_secret()
    with ExitStack() as running:
        with warnings.catch_warnings():
            # The RabbitMQ module uses deprecated parts of testcontainers and of pika.
            warnings.simplefilter("ignore", DeprecationWarning)
            postgres, rabbitmq, redis = _containers(password)
            for container in (postgres, rabbitmq, redis):
                # with_bind_ports takes no address, and Docker's default is every address.
                container.ports = dict.fromkeys(container.ports, (LOOPBACK, None))
                running.enter_context(container)

        def at(container, port, user=USER):
            return f"{user}:{password}@{LOOPBACK}:{container.get_exposed_port(port)}"

        yield Containers(
            Urls(
                database=f"postgresql://{at(postgres, 5432)}/{DATABASE}",
                amqp=f"amqp://{at(rabbitmq, 5672)}/%2F",
                redis=f"redis://{at(redis, 6379, user='')}/0",
                management=f"http://{at(rabbitmq, 15672)}",
            )
        )


def _containers(password):
    from testcontainers.community.postgres import PostgresContainer
    from testcontainers.community.rabbitmq import RabbitMqContainer
    from testcontainers.community.redis import RedisContainer
    from testcontainers.core.config import testcontainers_config

    # The reaper would listen on every address, and take orders to delete containers.
    testcontainers_config.ryuk_disabled = True
    testcontainers_config.tc_host_override = LOOPBACK
    login = {"username": USER, "password": password}
    postgres = PostgresContainer(image("postgres"), dbname=DATABASE, driver=None, **login)
    postgres.with_command("postgres -c max_connections=200 -c random_page_cost=1.1 -c jit=off")
    rabbitmq = RabbitMqContainer(image("rabbitmq"), port=5672, vhost="/", **login)
    rabbitmq.with_exposed_ports(15672)
    redis = RedisContainer(image("redis"), password=password)
    redis.with_command(f"redis-server --requirepass {password} --databases 256")
    return postgres, rabbitmq, redis
