import gc
import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from fanline.cli.output import AsJson, note, print_json, print_table, say, stderr
from fanline.cli.running import run
from fanline.embedded import Embedded
from fanline.errors import FanlineError
from fanline.processes.environment import on_embedded
from fanline.producers.demo.board import Board
from fanline.producers.demo.graph import graph_of, power_law_pairs, read_graph
from fanline.producers.demo.plan import Plan
from fanline.producers.demo.processes import Processes
from fanline.producers.demo.run import Demo
from fanline.settings import Settings

_GRAPH = "Follows, as `fanline import follows` reads them. By default a generated graph."
_THROUGHPUT = """\
  {timed_posts:,} posts in {timed_seconds:.1f} s, from the first write to the last timeline row,
  push and count. Retries are included, and the replay is not."""
_SUCCESS = """
Every timeline, push and count is exact, after {duplicates_skipped:,} duplicate deliveries,
{retries} retries and {dead_letters_replayed} replayed dead letters. Next, run your own: \
fanline up"""


def demo(
    graph: Annotated[Path | None, typer.Option(metavar="FILE", help=_GRAPH)] = None,
    posts: Annotated[
        int, typer.Option(min=1, max=5_000_000, metavar="N", help="How many posts to write.")
    ] = 10_000,
    as_json: AsJson = False,
) -> None:
    # libpq's settings too: PGHOSTADDR would outrank the host in the throwaway database's URL.
    for name in list(os.environ):
        if name.upper().startswith(("FANLINE_", "PG", "OTEL_", "DJANGO_")):
            del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()
    gc.set_threshold(200_000)  # The import makes many lists, none of them in a cycle.
    try:
        with Board(stderr) as board:
            board.show("Graph")
            plan = Plan(read_graph(graph) if graph else graph_of(power_law_pairs()), posts)
            board.show("Graph", len(plan.graph), len(plan.graph))
            board.show("Servers")
            with Embedded.throwaway(lambda news: board.show("Servers", news=news)) as servers:
                # Built and not loaded, so that no .env is read. The children's directory has none.
                settings = on_embedded(Settings.model_construct(), servers)
                pids = {name: server.pid for name, server in servers.status().items()}
                report = run(Demo(plan, Processes(settings, servers.home, pids), board).run(graph))
    except KeyboardInterrupt:
        note("Interrupted. The demo's processes, servers and files are gone.")
        raise
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if failed := ", ".join(check.name for check in report["checks"] if not check.passed):
        raise FanlineError(f"The demo's results differ from what its input must give: {failed}.")


def _print_report(report: dict[str, Any]) -> None:
    verdicts = {True: Text("exact", "green"), False: Text("DIFFERS", "bold red")}
    say("")
    checks = [[c.name, c.expected, c.found, verdicts[c.passed]] for c in report["checks"]]
    print_table(["Check", "Expected", "Found", ""], checks)
    for check in report["checks"]:
        for difference in check.differences:
            say(f"{check.name}: {difference}", "red")
    say("")
    usage = []
    for each in report["processes"]:
        figures = (f"{each['cpu_seconds']:.1f} s", each["peak_mb"] and f"{each['peak_mb']} MB")
        usage.append([each["process"], *(Text(text or "", justify="right") for text in figures)])
    print_table(["Process", "CPU while timed", "Peak memory"], usage)
    say("\n{posts_per_second:,} posts/s".format_map(report), "bold")
    say(_THROUGHPUT.format_map(report), "dim")
    if latency := report["latency"]:
        say("{p50_ms:g} ms from commit to timeline (p99 {p99_ms:g} ms)".format_map(latency), "bold")
        say(f"  {latency['posts']} posts over HTTP, one at a time, with no other load.", "dim")
    if report["ok"]:
        say(_SUCCESS.format_map(report), "green")
