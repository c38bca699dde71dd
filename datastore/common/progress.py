"""A progress bar with an ETA on a terminal, and occasional plain lines anywhere else."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

_LINE_SECONDS = 10


class Progress:
    """Writes to standard error, so that standard output holds results alone."""

    def __init__(self, label: str, enabled: bool = True, log: Path | None = None) -> None:
        self._label, self._enabled, self._log = label, enabled, log
        self._bar: Any = None
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def eta(self, done: int, total: int) -> float | None:
        """Seconds left at the mean rate since the first update."""
        if self._first is None or done <= self._first[1]:
            return None
        return (time.monotonic() - self._first[0]) * (total - done) / (done - self._first[1])

    def update(self, done: int, total: int, detail: str = "") -> None:
        """Reports that `done` of `total` units are finished."""
        now = time.monotonic()
        self._first = self._first or (now, done)
        if not self._enabled:
            return
        if self._bar is None:
            self._bar = self._start_bar() if sys.stderr.isatty() else False
        line_due = now - self._last_line >= _LINE_SECONDS or done == total
        if not (line_due or self._bar):
            return
        eta = self.eta(done, total)
        text = f"{done}/{total}  {detail}  ETA {'?' if eta is None else timedelta(seconds=round(eta))}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, text=text)
        if line_due:
            self._last_line = now
            self.say(f"{self._label} {text}", shown=not self._bar)

    def say(self, text: str, shown: bool = True) -> None:
        """Adds a line to the log, if there is one, and prints it if it is to be `shown`."""
        if not self._enabled:
            return
        if shown:
            with suppress(OSError):  # a closed terminal or pipe must not end the work
                print(text, file=sys.stderr, flush=True)
        if self._log:
            with self._log.open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%F %T')}  {text}\n")

    def _start_bar(self) -> Any:
        from rich import console, progress

        label, text = (
            progress.TextColumn(form, markup=False) for form in ("{task.description}", "{task.fields[text]}")
        )
        bar = progress.Progress(
            label, progress.BarColumn(), text, console=console.Console(stderr=True), refresh_per_second=4
        )
        bar.add_task(self._label, text="")
        bar.start()
        return bar
