"""Shows each stage's progress: live on a terminal, and as plain lines elsewhere."""

import time
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from fanline.text import printable

_STAGES = {
    "Graph": "users, and what each must get",
    "Servers": "PostgreSQL, RabbitMQ, Redis",
    "Follows": "imported through COPY",
    "Processes": "serve, relay, workers, archiver",
    "Devices": "webhooks registered",
    "Posts": "committed with their events",
    "Relay": "confirmed by RabbitMQ",
    "Timelines": "posts fanned out",
    "Pushes": "signatures verified",
    "Analytics": "posts counted",
    "Duplicates": "sent twice, applied once",
    "Retries": "through the TTL queues",
    "Dead letters": "after 7 attempts each",
    "Replay": "fanline dlq replay --all",
    "Latency": "single posts over HTTP",
    "Check": "every store against the input",
}
_SECONDS_BETWEEN_LINES = 5


@dataclass
class _Stage:
    note: str
    done: int = 0
    total: int | None = None
    began: float | None = None
    ended: float | None = None

    @property
    def count(self) -> str:
        if self.ended or not self.total:
            return f"{self.done:,}" if self.done or self.total == 0 else ""
        return f"{self.done:,}/{self.total:,}"

    @property
    def seconds(self) -> str:
        return f"{(self.ended or time.monotonic()) - self.began:.1f} s" if self.began else ""


class Board:
    def __init__(self, console: Console) -> None:
        self.moved_at = time.monotonic()
        """When a stage last got further."""
        self._console = console
        self._stages = {name: _Stage(note) for name, note in _STAGES.items()}
        self._spinner = Spinner("dots", style="cyan")
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        self._live = Live(self, console=console, refresh_per_second=5, redirect_stdout=False)
        self._printed_at = self.moved_at
        self._failed = False

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._failed = failure is not None
        if self._is_live:
            self._live.stop()

    @property
    def under_way(self) -> str:
        return ", ".join(
            f"{name} {stage.count}".strip()
            for name, stage in self._stages.items()
            if stage.began and not stage.ended
        )

    def show(self, name: str, done: int = 0, total: int | None = None) -> None:
        """Begins the stage if need be, and ends it when `done` reaches `total`."""
        stage, now = self._stages[name], time.monotonic()
        if stage.began is None or done != stage.done:
            self.moved_at = now
        stage.began = stage.began or now
        stage.done, stage.total = done, total
        if total is not None and done >= total:
            self.finish(name)
        elif not self._is_live and now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print(f"... {self.under_way}")

    def tell(self, name: str, news: str) -> None:
        """What a stage without a count is doing."""
        self._stages[name].note = printable(news)
        if not self._is_live:
            self._print(f"{name}: {printable(news)}")

    def finish(self, name: str) -> None:
        stage = self._stages[name]
        if not stage.ended:
            stage.note, stage.ended = _STAGES[name], time.monotonic()
            self.moved_at = stage.ended
            if not self._is_live:
                self._print(f"{name}: {f'{stage.count} {stage.note}'.strip()} ({stage.seconds})")

    def __rich__(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        bar_width = min(30, max(5, self._console.width - 71))
        for width in (1, 12, bar_width):
            grid.add_column(width=width, no_wrap=True)
        grid.add_column(min_width=15, no_wrap=True, justify="right")
        grid.add_column(width=31, no_wrap=True, style="dim")
        grid.add_column(width=7, no_wrap=True, style="dim", justify="right")
        plain = self._console.options.ascii_only
        for name, stage in self._stages.items():
            sign: Text | Spinner = Text(" ")
            if stage.ended:
                sign = Text("+" if plain else "✓", "green")
            elif stage.began and self._failed:
                sign = Text("x" if plain else "✗", "red")
            elif stage.began:
                sign = Text(">") if plain else self._spinner
            share = 1 if stage.ended else stage.done / stage.total if stage.total else 0
            bar = ProgressBar(1, share, bar_width, complete_style="cyan", finished_style="green")
            label = Text(name, "bold" if stage.began else "dim")
            grid.add_row(sign, label, bar, Text(stage.count), Text(stage.note), stage.seconds)
        return grid

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._console.print(line, soft_wrap=True)
