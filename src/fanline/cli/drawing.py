"""Draws a status for the terminal: as tables, and as the live picture of the pipeline."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from fanline.cli.output import cell, table
from fanline.durations import span as span
from fanline.maintenance.monitoring import shedding
from fanline.maintenance.monitoring.concerns import Concern
from fanline.maintenance.monitoring.depths import Outbox, QueueDepth
from fanline.maintenance.monitoring.status import ConsumerStatus, Status
from fanline.maintenance.monitoring.watching import Verdict
from fanline.text import one_line

_BARS = "▁▂▃▄▅▆▇█"
_PLOTTED = 24
_NAMED_TYPES = 5
_NAMED_KEYS = 3


def headline(verdict: Verdict) -> RenderableType:
    count = len(verdict.concerns)
    title = "1 thing needs attention" if count == 1 else f"{count:,} things need attention"
    lines = [Text(title, "bold red") if count else Text("All is well", "bold green")]
    for each in verdict.concerns:
        colour = "red" if each.severity == "critical" else "yellow"
        lines.append(Text(f"{each.severity}: {each.message}", colour))
        if each.error:
            lines.append(Text(f"  {each.error}"))
        where = f"since {cell(each.since)} · runbook.md#{each.runbook}"
        lines += [Text(f"  {one_line(each.remedy)}"), Text(f"  {where}", "dim")]
    if verdict.stale and verdict.age_seconds is not None:
        lines.append(Text(f"The figures below are {span(verdict.age_seconds)} old.", "bold yellow"))
    return Group(*lines, "")


def tables(status: Status, concerns: Sequence[Concern] = ()) -> RenderableType:
    columns = ["consumer", "state", "workers", "backlog", "age", "done/s", "drains in", "retrying"]
    rows = [
        (
            each.name,
            _state(each, concerns),
            len(each.workers),
            each.backlog,
            each.backlog_age_seconds and span(each.backlog_age_seconds),
            round(each.rates.done) if each.rates else None,
            _drain(each),
            each.queues and each.queues.retrying,
            each.dead_letters,
        )
        for each in status.consumers
    ]
    totals = Table.grid(padding=(0, 2))
    totals.add_column(style="bold", no_wrap=True)
    for row in _totals(status):
        totals.add_row(*row)
    parts: list[RenderableType] = [totals, "", table([*columns, "dead"], rows)]
    for each in status.consumers:
        parts += [Text.assemble(f"{each.name}: ", why) for why in _reasons(each)]
    if not rows:
        remedy = "" if status.broker_error else " Run `fanline topology declare`."
        parts.append(f"There are no consumers yet.{remedy}")
    if status.queues:
        depths = [(queue.name, _ready(queue)) for queue in status.queues]
        parts += ["", table(("queue", "events ready"), depths)]
    return Group(*parts)


class Picture:
    """Remembers each consumer's recent rate, to plot it."""

    def __init__(self) -> None:
        self._done: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_PLOTTED))

    def draw(self, status: Status, concerns: Sequence[Concern] = ()) -> RenderableType:
        outbox, letters, *notices = (
            Text.assemble((f"{label}  ", "bold"), text) for label, text in _totals(status)
        )
        flow = Tree(outbox, guide_style="dim")
        exchange = flow.add(Text("exchange", "bold"))
        for consumer in status.consumers:
            exchange.add(self._consumer(consumer, _state(consumer, concerns)))
        for queue in status.queues[-2:]:  # The two for dead letters come last.
            if queue.ready or queue.missing:
                letters += Text.assemble(f" · {queue.name} ", _ready(queue))
        title = Text.assemble(("fanline", "bold"), "  ", cell(status.at), ("  Ctrl-C ends", "dim"))
        return Group(title, flow, letters, *notices)

    def _consumer(self, consumer: ConsumerStatus, state: Text) -> RenderableType:
        workers = f"{len(consumer.workers)} worker{'s' * (len(consumer.workers) != 1)}"
        title = Text.assemble((consumer.name, "bold cyan"), "  ", state)
        if consumer.workers:
            title += f" · {workers}, {consumer.in_flight:,} in hand"
        if consumer.dead_letters:
            title += Text.assemble(" · ", (f"{consumer.dead_letters:,} dead", "red"))
        lines = [title]
        if queues := consumer.queues:
            lanes = Text.assemble("vip ", _ready(queues.vip), " · normal ", _ready(queues.normal))
            if consumer.held:
                lanes += f" · held {consumer.held:,}"
            if consumer.backlog_age_seconds is not None:
                lanes += f" · oldest {span(consumer.backlog_age_seconds)}"
            if drain := _drain(consumer):
                lanes += f" · drains in {drain}" if consumer.drain_seconds else f" · {drain}"
            tiers = [
                Text.assemble((queue.name.rpartition(".")[2] + ":", "dim"), _ready(queue))
                for queue in queues.retries
            ]
            lines.append(_labelled("lanes", lanes))
            if tiers:
                lines.append(_labelled("retry", Text("  ").join(tiers)))
        if rates := consumer.rates:
            done = self._done[consumer.name]
            done.append(rates.done)
            plot = "".join(_BARS[round(rate / (max(done) or 1) * 7)] for rate in done)
            failed = (f"{rates.failed:,.1f} failed/s", "yellow" if rates.failed else "")
            speed = Text.assemble(
                (plot.ljust(_PLOTTED), "green"), f" {rates.done:,.0f} done/s · ", failed
            )
            lines.append(_labelled("rate", speed))
        return Group(*lines, *(Text("  ") + why for why in _reasons(consumer)))


def _labelled(label: str, content: Text) -> Text:
    return Text.assemble((f"  {label:6}", "dim"), content)


def _totals(status: Status) -> Iterator[tuple[str, Text]]:
    """The labelled lines of both views. The outbox and the dead letters come first."""
    yield "outbox", Text(_outbox(status.outbox))
    yield "dead letters", Text(f"{status.dead_letters:,} open", "red" * bool(status.dead_letters))
    running = (f"{role} {each.running}" for role, each in status.processes.items())
    yield "processes", Text(" · ".join(running))
    level, unmonitored = status.shedding_level, " (no monitor runs)" * (not status.monitored)
    effect = f"level {level}: {shedding.EFFECTS[level]}{unmonitored}"
    yield "shedding", Text(effect, "yellow" if level else "")
    lines = [
        f"{each.events:,} of {one_line(each.event_type, 80)}, the last at {cell(each.last_at)}"
        for each in status.unsubscribed[:_NAMED_TYPES]
    ]
    if more := len(status.unsubscribed) - len(lines):
        lines.append(f"and {more:,} more types, which --json lists")
    if lines:
        yield "no subscriber", Text("\n".join(lines), "yellow")
    for each in status.holding_back:
        line = f"{each.consumer} holds back rows from {cell(each.since)} on: {each.why}"
        yield "retention", Text(line, "yellow")
    for source in status.sources:
        line = f"{source.kind} {source.name} is {source.state}, {source.events:,} received"
        if source.unseen_types:
            line += f" · not seen yet: {', '.join(source.unseen_types)}"
        yield "source", Text(one_line(line, 1000))
    for reader in status.subscribers:
        over = "over " * reader.waiting_is_more
        line = f"{reader.name} is {reader.state}, {over}{reader.waiting:,} waiting"
        if reader.behind_seconds:
            line += f", the oldest for {span(reader.behind_seconds)}"
        yield "subscriber", Text(one_line(line))


def _outbox(outbox: Outbox) -> str:
    text = f"{outbox.due:,} due"
    if outbox.age_seconds is not None:
        text += f", the oldest for {span(outbox.age_seconds)}"
    text += f" · {outbox.deferred:,} deferred"
    if outbox.next_due_seconds is not None:
        text += f", the next due in {span(outbox.next_due_seconds)}"
    return text + " (estimated)" * outbox.estimated


def _state(consumer: ConsumerStatus, concerns: Sequence[Concern]) -> Text:
    problems = [] if consumer.state == "active" else [Text(consumer.state, "yellow")]
    if consumer.breaker != "closed":
        problems.append(Text(f"breaker {consumer.breaker}", "red"))
    own = [each.kind for each in concerns if each.consumer == consumer.name]
    problems += [Text(kind, "red") for kind in own if kind in ("failing", "parked")]
    if not consumer.workers:
        problems.append(Text("no worker", "yellow"))
    return Text(", ").join(problems) or Text("running", "green")


def _reasons(consumer: ConsumerStatus) -> list[Text]:
    reasons = []
    if consumer.paused_at:
        by = one_line(consumer.paused_by or "somebody")
        reasons.append(Text(f"paused by {by} at {cell(consumer.paused_at)}", "yellow"))
    if consumer.breaker != "closed":
        since, error = cell(consumer.breaker_opened_at), one_line(consumer.breaker_error or "")
        reasons.append(Text(f"breaker opened at {since}: {error}", "red"))
    if waiting := consumer.held - consumer.blocked:
        reasons.append(Text(f"{waiting:,} of its backlog are held until their handler has room"))
    if consumer.blocked:
        how = ["their key (`fanline keys`)"] * consumer.ordered
        how += ["a limit (`fanline limits list`)"] * bool(consumer.limits)
        reasons.append(
            Text(f"{consumer.blocked:,} of its backlog wait for {' or '.join(how) or 'their key'}")
        )
    for each in consumer.held_keys[:_NAMED_KEYS]:
        key, blocker = one_line(each.key, 80), one_line(each.blocker, 80)
        held = f"key {key} is held for {span(each.seconds)}, with {each.events:,} behind {blocker}"
        reasons.append(Text(f"{held}, which {each.why}", "yellow"))
    if (more := consumer.keys_held - _NAMED_KEYS) > 0:
        reasons.append(Text(f"{more:,} more keys are held", "yellow"))
    return reasons


def _drain(consumer: ConsumerStatus) -> str | None:
    if not consumer.backlog or not consumer.rates:
        return None
    return span(consumer.drain_seconds) if consumer.drain_seconds else "not draining"


def _ready(queue: QueueDepth) -> Text:
    return Text("missing", "red") if queue.missing else cell(queue.ready)
