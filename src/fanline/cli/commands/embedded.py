"""`fanline embedded`: the PostgreSQL, RabbitMQ and Redis under FANLINE_HOME."""

import shlex
from typing import Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, print_table
from fanline.embedded import Embedded
from fanline.settings import Settings

app = typer.Typer()
Names = Annotated[
    list[str] | None,
    typer.Argument(help="postgres, rabbitmq or redis. By default all three.", show_default=False),
]


@app.command()
def start(servers: Names = None, as_json: AsJson = False) -> None:
    """Install the servers if need be, and start whichever is down."""
    Embedded(Settings.load().home).start(*servers or (), report=note)
    status(as_json)


@app.command()
def stop(servers: Names = None, as_json: AsJson = False) -> None:
    """Stop the servers. Their data stays."""
    Embedded(Settings.load().home).stop(*servers or (), until_reaped=True)
    status(as_json)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show each server's process, port and data directory."""
    servers = Embedded(Settings.load().home).status()
    if as_json:
        print_json(servers)
        return
    rows = [
        (name, "running" if s.pid else "stopped", str(s.pid or ""), str(s.port or ""), s.data_dir)
        for name, s in servers.items()
    ]
    print_table(["Server", "State", "Pid", "Port", "Data"], rows)


@app.command()
def env(as_json: AsJson = False) -> None:
    """Print the servers' URLs, passwords included, as `export` lines for a shell."""
    urls = vars(Embedded(Settings.load().home).urls)
    variables = {f"FANLINE_{key.upper()}_URL": urls[key] for key in ("database", "amqp", "redis")}
    if as_json:
        print_json(variables)
        return
    for name, url in variables.items():
        print(f"export {name}={shlex.quote(url)}")
