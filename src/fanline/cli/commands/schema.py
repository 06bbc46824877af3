import json
from typing import Annotated

import typer

from fanline import asyncapi
from fanline.app import load_consumers
from fanline.errors import UsageError
from fanline.settings import Settings


def schema(
    title: Annotated[str | None, typer.Option(help="By default FANLINE_NAMESPACE.")] = None,
    app_version: Annotated[str, typer.Option(help="The version of your app.")] = "1",
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    settings = Settings.load()
    if not settings.app:
        raise UsageError("Set FANLINE_APP to the modules or `.py` files that have your consumers.")
    consumers = load_consumers(settings.app)
    named = title or settings.service or ", ".join(consumers)
    described = asyncapi.document(consumers.values(), settings.namespace, named, app_version)
    print(json.dumps(described, indent=None if as_json else 2, default=str))
