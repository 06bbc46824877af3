"""Has `manage.py migrate`, and so Django's test runner too, create fanline's schema."""

import sys
from typing import TextIO

from django.apps import AppConfig
from django.db.models.signals import pre_migrate

from fanline.django import project


class FanlineConfig(AppConfig):  # type: ignore[misc]
    name = "fanline.django"
    label = "fanline"

    def ready(self) -> None:
        pre_migrate.connect(_migrate, sender=self)


def _migrate(using: str, verbosity: int, stdout: TextIO = sys.stdout, **_: object) -> None:
    """Before Django's own migrations, so that those can emit."""
    from fanline.migrations import runner

    if using == project.database_alias():
        with project.database().cursor() as cursor:
            # An unset FANLINE_APP is one empty entry here, so it does not mean the post service.
            cursor.execute(runner.script(project.setting("FANLINE_APP").split(",")))
        if verbosity:
            stdout.write("fanline's tables are up to date.\n")
