"""Reads fanline's settings and consumers from a Django project."""

import importlib
import os
import re
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import autodiscover_modules, import_string, module_has_submodule

from fanline import Consumer


def setting(name: str) -> str:
    """The variable, or else Django's setting of that name, as a variable would spell it."""
    value = os.environ.get(name) or getattr(settings, name, None)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def database_alias() -> str:
    return setting("FANLINE_DATABASE") or "default"


def database() -> Any:
    alias = database_alias()
    if alias not in connections or connections[alias].vendor != "postgresql":
        raise ImproperlyConfigured(
            f"fanline needs PostgreSQL, and DATABASES[{alias!r}] is not that. Change its ENGINE, "
            "or name another alias in FANLINE_DATABASE."
        )
    return connections[alias]


def environment() -> dict[str, str]:
    """The variables that make the `fanline` command, and its children, work on this project."""
    found = {name: setting(name) for name in dir(settings) if name.startswith("FANLINE_")}
    found["FANLINE_DATABASE_URL"] = setting("FANLINE_DATABASE_URL") or _connection_string()
    own = ["fanline.django.consumers"] if consumers() else []
    entries = [*filter(None, setting("FANLINE_APP").split(",")), *own]
    found["FANLINE_APP"] = ",".join(dict.fromkeys(entries))
    return found


def _connection_string() -> str:
    from psycopg import pq
    from psycopg.conninfo import make_conninfo

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    given = database().get_connection_params()
    options = {name: value for name, value in given.items() if name in known}
    if role := database().settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"([\\ ])", r"\\\1", role)
        options["options"] = f"{options.get('options', '')} -c role={escaped}"
    return make_conninfo(**options)


def consumers() -> list[Consumer]:
    found = [
        value
        for app in apps.get_app_configs()
        if app.label != "fanline" and module_has_submodule(app.module, "consumers")
        for value in vars(importlib.import_module(f"{app.name}.consumers")).values()
        if isinstance(value, Consumer)
    ]
    for alias, given in getattr(settings, "TASKS", {}).items():
        if hasattr(import_string(given["BACKEND"]), "fanline_consumers"):
            from fanline.django.backend import task_backends

            autodiscover_modules("tasks")  # So that their code is part of a worker's version.
            found += task_backends[alias].fanline_consumers().values()
    return found
