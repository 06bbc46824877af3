"""`fanline embedded`: the PostgreSQL, RabbitMQ and Redis under FANLINE_HOME."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, print_table

if TYPE_CHECKING:
    from fanline.embedded import Embedded

app = typer.Typer(
    name="embedded",
    help="Run PostgreSQL, RabbitMQ and Redis locally, without Docker.",
    no_args_is_help=True,
)
Names = Annotated[
    list[str] | None,
    typer.Argument(help="postgres, rabbitmq or redis. By default all three.", show_default=False),
]


@app.command()
def start(servers: Names = None, as_json: AsJson = False) -> None:
    """Install the servers if need be, and start whichever is down."""
    embedded = _embedded()
    embedded.start(*servers or (), report=note)
    _print_status(embedded, as_json)


@app.command()
def stop(servers: Names = None, as_json: AsJson = False) -> None:
    """Stop the servers. Their data stays."""
    embedded = _embedded()
    embedded.stop(*servers or (), until_reaped=True)
    _print_status(embedded, as_json)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show each server's process, port and data directory."""
    _print_status(_embedded(), as_json)


@app.command()
def env(as_json: AsJson = False) -> None:
    """Print the servers' URLs, passwords included, as `export` lines for a shell."""
    urls = _embedded().urls
    variables = {
        "FANLINE_DATABASE_URL": urls.database,
        "FANLINE_AMQP_URL": urls.amqp,
        "FANLINE_REDIS_URL": urls.redis,
    }
    if as_json:
        print_json(variables)
        return
    for name, url in variables.items():
        print(f"export {name}={shlex.quote(url)}")


def _embedded() -> "Embedded":
    from fanline.embedded import Embedded
    from fanline.settings import Settings

    return Embedded(Settings.load().home)


def _print_status(embedded: "Embedded", as_json: bool) -> None:
    statuses = embedded.status()
    if as_json:
        print_json(statuses)
        return
    print_table(
        ["Server", "State", "Pid", "Port", "Data"],
        [
            [
                name,
                "running" if server.running else "stopped",
                str(server.pid or ""),
                str(server.port or ""),
                server.data_dir,
            ]
            for name, server in statuses.items()
        ],
    )
