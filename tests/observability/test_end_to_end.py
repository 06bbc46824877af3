"""One `fanline up`, from an empty database to Ctrl-C.

A process dies and a consumer fails, as Prometheus, a collector and a webhook see it.
"""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fanline.embedded.ports import free_ports
from fanline.embedded.processes import is_alive
from tests.support.observing import ROOT, get, log_lines, prometheus, receiver, value_of
from tests.support.waiting import eventually

APP = """
    import logging
    from pathlib import Path
    from fanline import Consumer

    shop = Consumer("shop")

    @shop.transactional("post.created")
    async def record(events, db):
        logging.getLogger("shop").info("Recording")
        if not Path("mended").exists():
            raise ValueError("No <b>luck</b>")
        await db.execute("INSERT INTO fanline.outbox (event_type) VALUES ('mail')")

    @shop.external("mail")
    def mail(event):
        logging.getLogger("shop").info("Mailing")

    @shop.transactional("count")
    async def count(events, db):
        pass

    @shop.cron("* * * * * *")
    async def tick(run, db):
        pass
"""
TOKEN = "s3cret"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
TRACE, CALLER = "ab" * 16, "cd" * 8
FAILED = 2
SERVICES = ("serve", "relay", "scheduler", "dlq archive")


@pytest.mark.slow
async def test_a_failing_consumer_is_seen_everywhere(pipeline, tmp_path):
    pipeline.write_app(APP)
    pipeline.configure(app=(*pipeline.settings.app, "timeline"))
    await pipeline.rows("DROP SCHEMA fanline CASCADE")
    [metrics_port] = free_ports(1)
    parent = f"127.0.0.1:{metrics_port}"
    with receiver() as collector, receiver() as chat, prometheus(tmp_path, parent, TOKEN) as prom:
        up = pipeline.start(
            *("up", "--port", "0"),
            FANLINE_ADMIN_TOKEN=TOKEN,
            FANLINE_METRICS_PORT=str(metrics_port),
            FANLINE_ALERT_WEBHOOK_URL=f"{chat.url}/hidden-path",
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_BSP_SCHEDULE_DELAY="200",
            TMPDIR=str(tmp_path),
        )
        await up.logged("Servers    those of the URL settings")
        api = re.search(r"API +(\S+)", up.log)[1]
        children = children_of(up)
        assert set(children) == {*SERVICES, "consume shop", "consume timeline"}
        password = urlsplit(pipeline.settings.database_url).password
        assert password not in str([child.cmdline() for child in children.values()]) + up.log
        children["relay"].kill()
        await up.logged("was killed by signal 9")

        assert (await get(f"http://{parent}/readyz")).status_code == 200
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            caller = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
            post = {"author_id": 1, "body": "Hello"}
            created = await client.post(f"{api}/posts", json=post, headers=caller)
            event_id = created.json()["event_id"]

            await eventually(lambda: told(chat), [("firing", "FanlineNewDeadLetters")])
            await eventually(lambda: firing(prom), [("FanlineNewDeadLetters", "shop")])
            (tmp_path / "mended").touch()
            letter = await pipeline.value("SELECT id FROM fanline.dead_letters")
            replay = await client.post(f"{api}/retry/dead-letters/{letter}/retry", headers=ADMIN)
            assert replay.is_success, replay.text

        await pipeline.emit("count", *[{}] * 20)
        await check_trace(collector)
        await check_metrics(api)
        await eventually(lambda: queries_without_data(prom), [])
        await eventually(lambda: firing(prom), [])
        await eventually(lambda: told(chat)[1:], [("resolved", "FanlineNewDeadLetters")])
        assert await pipeline.value("SELECT count(*) FROM fanline.timeline_entries") == 1
        await check_stop(up)

    recorded = [(n["consumer"], n["event_id"], n["attempt"]) for n in log_lines(up, "Recording")]
    assert recorded == [("shop", event_id, attempt) for attempt in (1, 2, 3, 4, 1)]
    [mailed], [dead] = log_lines(up, "Mailing"), log_lines(up, "An event is dead")
    assert (mailed["consumer"], mailed["attempt"], mailed["trace_id"]) == ("shop", 1, TRACE)
    assert (dead["consumer"], dead["event_id"], dead["attempt"]) == ("shop", event_id, 4)
    assert "hidden-path" not in up.log
    assert not list(tmp_path.glob("fanline-metrics-*"))


def children_of(process):
    children = psutil.Process(process.pid).children()
    return {" ".join(child.cmdline()[4:]).partition(" --")[0]: child for child in children}


async def check_stop(up):
    children = children_of(up)
    os.killpg(up.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
    assert await up.exit_code() == 0
    assert not any(map(is_alive, children.values()))
    stopped = [line["process"] for line in log_lines(up, "Stopped")]
    assert len(stopped) == 7
    turns = [set(stopped[:2]), stopped[2], set(stopped[3:5]), stopped[-1]]
    assert turns == [{"serve", "scheduler"}, "relay", {"shop", "timeline"}, "up"]


def told(chat):
    alerts = [alert for body in chat.bodies for alert in json.loads(body)["alerts"]]
    return [(alert["status"], alert["labels"]["alertname"]) for alert in alerts]


async def query(prom, expression):
    answer = (await get(f"{prom}/query", params={"query": expression})).json()
    assert answer["status"] == "success", (expression, answer)
    return [series for series in answer["data"]["result"] if series["value"][1] != "NaN"]


async def firing(prom):
    found = [series["metric"] for series in await query(prom, 'ALERTS{alertstate="firing"}')]
    return [(labels["alertname"], labels.get("consumer")) for labels in found]


async def queries_without_data(prom):
    dashboard = json.loads(Path(ROOT, "deploy/grafana/dashboard.json").read_text())
    expressions = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]
    assert len(expressions) > 20
    variable = dashboard["templating"]["list"][1]["query"]
    metric, label = variable.removeprefix("label_values(").rstrip(")").split(", ")
    expressions.append(f'{metric}{{{label}="shop"}}')
    filled = [e.replace("$__rate_interval", "5m").replace("$consumer", ".*") for e in expressions]
    return [expression for expression in filled if not await query(prom, expression)]


async def check_metrics(api):
    """`serve` has the children's metrics too."""

    async def scraped(name, **labels):
        return value_of((await get(f"{api}/metrics", headers=ADMIN)).text, name, **labels)

    assert (await get(f"{api}/metrics")).status_code == 401
    worker = {"consumer": "shop", "process": "shop", "replica": "0"}
    await eventually(lambda: scraped("fanline_batch_size_sum", handler="count", **worker), 20)
    assert await scraped("fanline_deliveries_total", outcome="retried", **worker) == 3
    assert await scraped("fanline_deliveries_total", outcome="dead", **worker) == 1
    assert await scraped("fanline_handler_seconds_count", handler="record", **worker) == 5
    await eventually(lambda: scraped("fanline_lease_seconds_count", **worker), 1)


async def check_trace(collector):
    def spans():
        return [
            span
            for body in collector.bodies
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    def edges():
        ours = [span for span in spans() if span.trace_id.hex() == TRACE]
        names = {span.span_id.hex(): span.name for span in ours} | {CALLER: "caller"}
        return [(names.get(s.parent_span_id.hex()), s.name, s.status.code == FAILED) for s in ours]

    whole = [
        ("caller", "POST /posts", False),
        ("POST /posts", "send post.created", False),
        *[("send post.created", "process post.created", True)] * 4,
        ("send post.created", "replay post.created", False),
        ("replay post.created", "process post.created", False),
        ("process post.created", "send mail", False),
        ("send mail", "process mail", False),
    ]
    whole.append(("send post.created", "process post.created", False))  # The timeline's.
    await eventually(lambda: Counter(edges()), Counter(whole))
    await eventually(lambda: sum(span.name == "process count" for span in spans()), 20)
    counted = {span.span_id for span in spans() if span.name == "process count"}
    linked = await eventually(
        lambda: {link.span_id for s in spans() if s.name == "batch count" for link in s.links}
    )
    assert linked <= counted
