import typer

from fanline.cli.running import run_process
from fanline.outbox_relay.relay import Relay

app = typer.Typer()


@app.command()
def relay() -> None:
    """Publish the outbox to RabbitMQ. Any number of relays may run."""
    run_process("relay", lambda settings, stop: Relay(settings, stop).run())
