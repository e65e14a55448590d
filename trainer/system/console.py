"""Prints a run's messages, and shows its progress as a live bar or as plain lines."""

import contextlib
import io
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Self, TypeVar

import rich.console
import rich.progress
import rich.table

T = TypeVar("T")

_SECONDS_BETWEEN_PLAIN_LINES = 10
_SECONDS_BETWEEN_UPDATES = 0.1
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Lets a run continue when nothing reads its output any more, as after `| head`."""
        discard(self.file)


_console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_ignoring_lost_output = contextlib.suppress(OSError)  # The terminal has hung up, or the log's disk is full.


def discard(stream: IO[str]) -> None:
    """Discards everything that is written to `stream` from now on."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Escapes control characters, so that text from a data file can't send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    """Prints a message. Characters that the output's encoding lacks are escaped."""
    encoding = _console.encoding
    with _ignoring_lost_output:
        _console.print(printable(message).encode(encoding, "backslashreplace").decode(encoding))


def silence() -> None:
    _console.quiet = True


@contextlib.contextmanager
def muted() -> Iterator[None]:
    before, _console.quiet = _console.quiet, True
    try:
        yield
    finally:
        _console.quiet = before


class Progress:
    """Shows how far a job has come and how long it has left."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self._title, self._total = title, total
        self._last_line = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=math.inf,  # A step may take minutes.
            disable=not _console.is_terminal,
        )
        self._task = self._bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            with _ignoring_lost_output:
                self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            with _ignoring_lost_output:
                self._bar.stop()

    def update(self, done: int, detail: str = "", *, important: bool = False) -> None:
        """Moves the bar. Without a terminal, it prints a line every ten seconds, and always if `important`."""
        # rich measures the speed from the first update on, which leaves out compilation.
        self._bar.update(self._task, completed=done)
        parts = [f"{self._title} {done:,}/{self._total:,}" if self._total else f"{self._title} {done:,}"]
        if detail:
            parts.append(detail)
        if (task := self._bar.tasks[0]).time_remaining is not None:
            parts.append(f"{rich.progress.TimeRemainingColumn(compact=True).render(task)} left")
        line, now = "  ".join(parts), time.monotonic()
        if _console.is_terminal:
            self._bar.update(self._task, description=line)
        elif important or now - self._last_line >= _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = now
            say(line)


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    due = 0.0
    with Progress(title, total) as progress:
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() >= due:  # An update takes as long as reading a short row.
                progress.update(done)
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES


def quoted(title: str, text: str) -> str:
    """Puts `text` under a title, with a bar before each line so that it can't be mistaken for a message of ours."""
    return "\n".join([f"{title}:", *(f"  │ {line}" for line in text.split("\n"))])


def table(values: Mapping[str, float | None]) -> str:
    """Formats names and numbers in two indented columns."""
    return columns([f"  {name}", f"{math.nan if value is None else value:10.4f}"] for name, value in values.items())


def columns(rows: Iterable[Sequence[str]]) -> str:
    """Lines up the cells of some rows. The text is the same for any terminal, and no cell is wrapped."""
    grid = rich.table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(printable, row))
    text = io.StringIO()
    plain = rich.console.Console(file=text, width=10**6, markup=False, emoji=False, force_jupyter=False)
    plain.print(grid, highlight=False)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
