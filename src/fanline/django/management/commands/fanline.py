"""`manage.py fanline …` is the `fanline` command, on the project's database and consumers."""

import os
import sys
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from fanline.cli.app import main
from fanline.django import project


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run the fanline command on this project: up, status, dlq and so on."

    def run_from_argv(self, argv: list[str]) -> None:
        """Past Django's parser, which would take `--help` and refuse fanline's options."""
        try:
            self.handle(*_without_djangos_options(argv[2:]))
        except CommandError as error:
            sys.exit(f"fanline: {error}")

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("args", nargs="...")

    def handle(self, *arguments: str, **_: object) -> None:
        os.environ.update(project.environment())
        # A child is a plain `fanline`, which has to find what manage.py finds.
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(each).resolve()) for each in sys.path)
        if not {"--help", "--version"}.intersection(arguments) and arguments:
            _name_the_other_servers()
        connections.close_all()
        main(list(arguments), "manage.py fanline")


def _without_djangos_options(arguments: list[str]) -> list[str]:
    """manage.py has acted on them already."""
    kept, words = [], iter(arguments)
    for word in words:
        if word in ("--settings", "--pythonpath"):
            next(words, None)
        elif not word.startswith(("--settings=", "--pythonpath=")):
            kept.append(word)
    return kept


def _name_the_other_servers() -> None:
    """In development, the embedded RabbitMQ and Redis stand in for those that are not named."""
    from dotenv import dotenv_values

    given = {**dotenv_values(".env"), **{name: v for name, v in os.environ.items() if v}}
    if given.get("FANLINE_AMQP_URL") or given.get("FANLINE_REDIS_URL"):
        return
    if not settings.DEBUG:
        raise CommandError(
            "Set FANLINE_AMQP_URL and FANLINE_REDIS_URL, in Django's settings or the environment. "
            "Only with DEBUG do the embedded servers stand in."
        )
    from fanline.cli.output import note
    from fanline.embedded import Embedded
    from fanline.errors import FanlineError

    embedded = Embedded(given.get("FANLINE_HOME"))
    try:
        embedded.start("rabbitmq", "redis", report=note)
    except FanlineError as error:
        raise CommandError(str(error)) from error
    os.environ["FANLINE_AMQP_URL"] = embedded.urls.amqp
    os.environ["FANLINE_REDIS_URL"] = embedded.urls.redis
    if not given.get("FANLINE_NAMESPACE"):  # Other projects share these servers.
        name = str(project.database().settings_dict["NAME"]).encode("ascii", "ignore").decode()
        os.environ["FANLINE_NAMESPACE"] = "db-" + "".join(filter(str.isalnum, name))[:40]
