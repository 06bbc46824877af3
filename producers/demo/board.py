"""Shows each stage's progress: live on a terminal, and as plain lines elsewhere."""

import time

from rich import progress
from rich.console import Console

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


class Board(progress.Progress):
    def __init__(self, console: Console) -> None:
        spinner, tick = ("line", "+") if console.options.ascii_only else ("dots", "✓")
        super().__init__(
            progress.SpinnerColumn(spinner, finished_text=f"[green]{tick}"),
            progress.TextColumn("{task.description:12}", "bold"),
            progress.BarColumn(min(30, max(5, console.width - 71)), complete_style="cyan"),
            progress.TextColumn("{task.fields[count]:>15}"),
            progress.TextColumn("{task.fields[note]:31.31}", "dim", markup=False),
            progress.TimeElapsedColumn(),
            console=console,
            refresh_per_second=5,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._stages: dict[str, progress.Task] = {}
        self.moved_at = self._printed_at = time.monotonic()
        """When a stage last got further."""

    @property
    def under_way(self) -> str:
        running = (task for task in self.tasks if not task.finished)
        return ", ".join(f"{task.description} {task.fields['count']}".strip() for task in running)

    def show(self, name: str, done: int = 0, total: int | None = None, news: str = "") -> None:
        """Begins the stage if need be, and ends it when `done` reaches `total`."""
        if name not in self._stages:
            self.add_task(name, total=None, completed=-1, count="", note="")
            self._stages[name] = self.tasks[-1]
        task, note = self._stages[name], printable(news) or _STAGES[name]
        if done != task.completed:
            self.moved_at = time.monotonic()
        count = "" if total is None else f"{done:,}" if done >= total else f"{done:,}/{total:,}"
        had_ended = task.finished
        self.update(task.id, completed=done, total=total, count=count, note=note)
        if task.finished and not had_ended:
            self._line(f"{name}: {count} {note} ({task.finished_time:.1f} s)")
        elif news:
            self._line(f"{name}: {note}")
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES and not task.finished:
            self._line(f"... {self.under_way}")

    def _line(self, text: str) -> None:
        self._printed_at = time.monotonic()
        if self.disable:
            self.console.print(text, soft_wrap=True)
