"""Runs both services on throwaway servers, and places an order. With --once it then exits."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from fanline.embedded import Embedded

HERE = Path(__file__).parent


def settings_of(name: str, servers: Embedded) -> dict[str, str]:
    with psycopg.connect(servers.urls.database, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return os.environ | {
        "FANLINE_NAMESPACE": name,
        "FANLINE_APP": f"{name}.py",
        "FANLINE_DATABASE_URL": urlsplit(servers.urls.database)._replace(path=name).geturl(),
        "FANLINE_AMQP_URL": servers.urls.amqp,
        "FANLINE_REDIS_URL": "none",
        "FANLINE_LOG_LEVEL": "warning",
    }


def start(settings: dict[str, str], stack: ExitStack) -> None:
    command = [sys.executable, "-m", "fanline", "up", "--port", "0"]
    up = subprocess.Popen(command, cwd=HERE, env=settings, stdout=subprocess.PIPE, text=True)
    stack.enter_context(up)
    stack.callback(up.terminate)
    console = next((line.split()[-1] for line in up.stdout if "Console" in line), None)
    if console is None:
        sys.exit(f"{settings['FANLINE_NAMESPACE']} did not start.")
    print(f"{settings['FANLINE_NAMESPACE']} is up: {console}", flush=True)


with suppress(KeyboardInterrupt), Embedded.throwaway(print) as servers, ExitStack() as stack:
    shop, billing = settings_of("shop", servers), settings_of("billing", servers)
    start(shop, stack)
    start(billing, stack)
    while True:
        subprocess.run([sys.executable, "shop.py"], cwd=HERE, env=shop, check=True)
        if "--once" in sys.argv:
            break
        print("Enter places another order, and Ctrl-C stops.", flush=True)
        if not sys.stdin.readline():
            break
