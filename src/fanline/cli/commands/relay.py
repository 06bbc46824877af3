from fanline.cli.running import run_process
from fanline.outbox_relay.relay import Relay


def relay() -> None:
    run_process("relay", lambda settings, stop: Relay(settings, stop).run())
