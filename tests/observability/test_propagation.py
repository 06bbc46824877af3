import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import get_current_span

from fanline import emit_async, tracing

IMPORTS = """
import sys, fanline, fanline.cli.app
assert not {"opentelemetry", "prometheus_client"} & set(sys.modules)
import fanline.outbox_relay.relay, fanline.observability.process
assert fanline.tracing.current_trace() is None
assert not {"opentelemetry", "fastapi"} & set(sys.modules)
import fanline.worker.worker  # redis-py imports OpenTelemetry's metrics for itself.
assert not {"opentelemetry.sdk.trace", "fanline.worker.spans", "fastapi"} & set(sys.modules)
"""


def test_nothing_is_imported_while_it_is_off():
    checked = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


async def test_emit_stores_the_callers_span(db):
    async with db.transaction():
        with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as span:
            await emit_async(db, "inside", {})
        await emit_async(db, "outside", {})
    cursor = await db.execute("SELECT event_type, headers FROM fanline.outbox")
    headers, context = dict(await cursor.fetchall()), span.get_span_context()
    assert headers["outside"] is None
    ids = f"00-{context.trace_id:032x}-{context.span_id:016x}-"
    assert headers["inside"]["traceparent"].startswith(ids)


async def test_a_trace_is_passed_on_only_within_its_transaction(db):
    insert = "INSERT INTO fanline.outbox (event_type) VALUES ('a') RETURNING headers"
    async with db.transaction():
        await db.execute(tracing.PASS_ON, {"trace": '{"traceparent": "x"}'})
        assert await (await db.execute(insert)).fetchone() == ({"traceparent": "x"},)
    assert await (await db.execute(insert)).fetchone() == (None,)


@pytest.mark.parametrize("header", ["", "00-zz", b"\xff", 7, ["x"], "0" * 10_000])
def test_a_broken_header_is_no_parent(header):
    parent = tracing.parent_in({"traceparent": header, "tracestate": header})
    assert not get_current_span(parent).get_span_context().is_valid
