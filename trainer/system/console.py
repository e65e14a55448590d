"""Prints a run's messages, and shows what it is doing: live in a terminal, and otherwise in plain lines."""

import contextlib
import functools
import io
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Self, TypeVar

import rich.console
import rich.live
import rich.progress
import rich.progress_bar
import rich.spinner
import rich.table
import rich.text

T = TypeVar("T")

_SECONDS_BETWEEN_PLAIN_LINES = 10
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BEFORE_SHOWING = 1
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


class Activity:
    """Something that the program is busy with, for as long as its `with` block lasts. It is shown if that is long."""

    def __init__(self, title: str) -> None:
        self.text = title
        self.began = self.last_news = time.monotonic()
        self.is_announced = False

    def __enter__(self) -> Self:
        _display.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        _display.remove(self)


@contextlib.contextmanager
def doing(title: str) -> Iterator[None]:
    """Says what is going on inside the block or the decorated function, if that takes more than a moment."""
    with Activity(title):
        yield


class Progress(Activity):
    """Shows how far a job has come and how long it has left."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self._title, self.total, self.done = title, total, done
        super().__init__(self._count())
        self._last_line = self.began
        self._estimate = rich.progress.Progress(
            speed_estimate_period=math.inf, disable=True
        )  # A step may take minutes.
        self._task = self._estimate.add_task(title, total=total, completed=done)

    def update(self, done: int, detail: str = "", *, important: bool = False) -> None:
        """Moves the bar. Without a terminal, it prints a line every ten seconds, and always if `important`."""
        # rich measures the speed from the first update on, which leaves out compilation.
        self._estimate.update(self._task, completed=done)
        self.done, self.last_news = done, time.monotonic()
        parts = [self._count()]
        if detail:
            parts.append(detail)
        if (task := self._estimate.tasks[0]).time_remaining is not None:
            parts.append(f"{rich.progress.TimeRemainingColumn(compact=True).render(task)} left")
        self.text = "  ".join(parts)
        if not _console.is_terminal and (important or self.last_news - self._last_line >= _SECONDS_BETWEEN_PLAIN_LINES):
            self._last_line = self.last_news
            say(self.text)

    def _count(self) -> str:
        return f"{self._title} {self.done:,}/{self.total:,}" if self.total else f"{self._title} {self.done:,}"


class _Display:
    """Shows the activities from a thread of its own, since the main one may be inside the compiler for minutes."""

    def __init__(self) -> None:
        self.compilations = 0
        self._activities: list[Activity] = []
        self.lock = threading.RLock()
        self._live: rich.live.Live | None = None
        self._closed = threading.Event()
        self._spinner = rich.spinner.Spinner("line")

    def add(self, activity: Activity) -> None:
        with self.lock:
            self._activities.append(activity)
            if len(self._activities) == 1:
                self.open()

    def remove(self, activity: Activity) -> None:
        with self.lock:
            self._activities.remove(activity)
            if not self._activities:
                self.close()

    def open(self) -> None:
        with self.lock, _ignoring_lost_output:
            if not self._activities:
                return
            self._closed = threading.Event()
            threading.Thread(target=self._keep_showing, args=[self._closed], name="display", daemon=True).start()
            if _console.is_terminal:
                self._live = rich.live.Live(
                    console=_console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
                )
                self._live.start()

    def close(self) -> None:
        with self.lock, _ignoring_lost_output:
            self._closed.set()
            live, self._live = self._live, None
            if live is not None:
                live.update("")
                live.stop()

    def _keep_showing(self, closed: threading.Event) -> None:
        while not closed.wait(_SECONDS_BETWEEN_FRAMES):
            with self.lock, _ignoring_lost_output:
                if closed.is_set():
                    return
                if _is_in_debugger():  # A live line would write over its prompt.
                    self.close()
                elif self._live is not None:
                    self._live.update(self._frame(), refresh=True)
                else:
                    self._announce()

    def _frame(self) -> rich.table.Table:
        """Every bar, and below them the innermost activity if that has none."""
        now, grid = time.monotonic(), rich.table.Table.grid(padding=(0, 1))
        shown = [activity for activity in self._activities if now - activity.began >= _SECONDS_BEFORE_SHOWING]
        for activity in shown:
            text = activity.text
            if activity is shown[-1] and (seconds := now - activity.last_news) >= _SECONDS_BEFORE_SHOWING:
                text += f" ({'compiling, ' if self.compilations > 0 else ''}{seconds:.0f} s)"
            line = rich.text.Text(printable(text), no_wrap=True, overflow="ellipsis")
            if isinstance(activity, Progress):
                grid.add_row(rich.progress_bar.ProgressBar(activity.total, activity.done, width=20), line)
            elif activity is shown[-1]:
                grid.add_row(self._spinner, line)
        return grid

    def _announce(self) -> None:
        """A log gets one line for an activity that has been silent for long."""
        activity = self._activities[-1]
        if not activity.is_announced and time.monotonic() - activity.last_news >= _SECONDS_BETWEEN_PLAIN_LINES:
            activity.is_announced = True
            say(f"{activity.text}{' (compiling)' if self.compilations > 0 else ''}...")


_display = _Display()


def _is_in_debugger() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in traceback.walk_stack(frame))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leaves the terminal to a library that draws progress bars of its own."""
    _display.close()
    try:
        yield
    finally:
        _display.open()


@functools.cache
def show_compilations() -> None:
    """From now on, an activity also says when JAX is tracing, lowering or compiling for it."""
    import jax

    def count(change: int, event: str, *values: object, **details: object) -> None:
        if event.startswith("/jax/core/compile/"):
            with _display.lock:
                _display.compilations += change

    jax.monitoring.register_scalar_listener(functools.partial(count, 1))
    jax.monitoring.register_event_duration_secs_listener(functools.partial(count, -1))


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
