from fanline.cli.running import run_process
from fanline.services.running import run_relay


def relay() -> None:
    run_process("relay", run_relay)
