import os
import time

from fanline import Consumer, Event

limited = Consumer("limited")
_STARTS = os.open(os.environ.get("BENCH_STARTS", os.devnull), os.O_WRONLY | os.O_APPEND)


@limited.external("called", rate="1000/s")
async def call(event: Event) -> None:
    os.write(_STARTS, f"{time.time()}\n".encode())
