import asyncio
import inspect
import time

_TRUTHY = object()


async def eventually(probe, equals=_TRUTHY, *, timeout=60):
    """Calls `probe`, plain or async, until its result is true or equals `equals`; returns it."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        result = probe()
        if inspect.isawaitable(result):
            result = await result
        if result if equals is _TRUTHY else result == equals:
            return result
        if time.monotonic() > deadline:
            wanted = "something true" if equals is _TRUTHY else repr(equals)
            raise AssertionError(f"After {timeout} s it is still {result!r:.2000}, not {wanted}.")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.2)
