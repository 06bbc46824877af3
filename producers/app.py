"""The post service as an app: all that the pipeline knows of it."""

from pkgutil import resolve_name

from fanline.apps import App, Command
from fanline.migrations.runner import PACKAGE, Schema

app = App(
    title="the post service",
    consumers={name: f"fanline.consumers.{name}" for name in ("timeline", "push", "analytics")},
    schema=Schema(PACKAGE / "migrations/posts", (PACKAGE / "producers", PACKAGE / "consumers")),
    commands={
        "demo": Command(
            "Start here",
            "fanline.producers.commands.demo",
            "Watch the whole pipeline on throwaway servers, with failures, and check every result.",
        ),
        "import": Command(
            "The post service",
            "fanline.producers.commands.imports",
            "Load an existing app's history from files. Safe to repeat, and sends no push.",
        ),
        "timelines": Command(
            "The post service",
            "fanline.producers.commands.timelines",
            "Look after the stored timelines.",
        ),
    },
    routes=lambda: resolve_name("fanline.producers.routes:router"),
    expiries=lambda consumers: resolve_name("fanline.producers.housekeeping:expiries")(consumers),
    jobs=lambda consumers: resolve_name("fanline.producers.housekeeping:jobs")(consumers),
    protected="timeline",
)
