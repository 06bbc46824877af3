from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from fanline.cli.output import AsJson, note, print_json, print_table, say, stderr
from fanline.errors import FanlineError

if TYPE_CHECKING:
    from fanline.producers.demo.run import Report

app = typer.Typer()


@app.command()
def demo(
    graph: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Follows, as `fanline import follows` reads them. By default a generated graph.",
        ),
    ] = None,
    posts: Annotated[
        int, typer.Option(min=1, max=5_000_000, metavar="N", help="How many posts to write.")
    ] = 10_000,
    as_json: AsJson = False,
) -> None:
    """Watch the whole pipeline on throwaway servers, with failures, and check every result."""
    import gc
    import signal
    from functools import partial

    from fanline.cli.running import run
    from fanline.embedded import Embedded
    from fanline.producers.demo.board import Board
    from fanline.producers.demo.graph import check_file
    from fanline.producers.demo.rig import Rig, forget_users_settings
    from fanline.producers.demo.run import make_plan, run_demo

    forget_users_settings()
    if graph:
        check_file(graph)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()
    gc.set_threshold(200_000)  # The import makes many lists, none of them in a cycle.
    try:
        with Board(stderr) as board:
            board.show("Graph")
            plan = make_plan(graph, posts)
            board.show("Graph", plan.graph.users, plan.graph.users)
            board.show("Servers")
            with Embedded.throwaway(partial(board.tell, "Servers")) as servers:
                report = run(run_demo(plan, graph, Rig(servers), board))
    except KeyboardInterrupt:
        note("Interrupted. The demo's processes, servers and files are gone.")
        raise
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if not report.ok:
        failed = ", ".join(check.name for check in report.checks if not check.passed)
        raise FanlineError(f"The demo's results differ from what its input must give: {failed}.")


def _print_report(report: "Report") -> None:
    verdicts = {True: Text("exact", "green"), False: Text("DIFFERS", "bold red")}
    say("")
    print_table(
        ["Check", "Expected", "Found", ""],
        [[each.name, each.expected, each.found, verdicts[each.passed]] for each in report.checks],
    )
    for check in report.checks:
        for difference in check.differences:
            say(f"{check.name}: {difference}", "red")
    say("")
    print_table(
        ["Process", "CPU while timed", "Peak memory"],
        [
            [
                each.process,
                Text(f"{each.cpu_seconds:.1f} s", justify="right"),
                Text(f"{each.peak_mb} MB" if each.peak_mb else "", justify="right"),
            ]
            for each in report.processes
        ],
    )
    say(f"\n{report.posts_per_second:,} posts/s", "bold")
    say(
        f"  {report.timed_posts:,} posts in {report.timed_seconds:.1f} s, from the first write to "
        "the last timeline row,\n  push and count. Retries are included, and the replay is not.",
        "dim",
    )
    if latency := report.latency:
        say(f"{latency.p50_ms:g} ms from commit to timeline (p99 {latency.p99_ms:g} ms)", "bold")
        say(f"  {latency.posts} posts over HTTP, one at a time, with no other load.", "dim")
    if report.ok:
        say(
            f"\nEvery timeline, push and count is exact, after {report.duplicates_skipped:,} "
            f"duplicate deliveries,\n{report.retries} retries and {report.dead_letters_replayed} "
            "replayed dead letters. Next, run your own: fanline up",
            "green",
        )
