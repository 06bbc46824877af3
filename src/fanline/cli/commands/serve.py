from functools import partial
from typing import Annotated

import typer

from fanline.cli.running import run_process
from fanline.web import server

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
Host = Annotated[
    str,
    typer.Option(
        help="Any but a loopback address needs FANLINE_API_TOKEN and FANLINE_ADMIN_TOKEN."
    ),
]


def serve(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    run_process("serve", partial(server.serve, host=host, port=port))
