"""What a terminal and a log show while the program is busy. Each test waits for the text, and times nothing."""

import io
import threading

import jax
import pytest

from trainer.system import console


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self._written = threading.Condition()

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def shows(self, text):
        with self._written:
            return self._written.wait_for(lambda: text in self.getvalue(), timeout=60)


def watch(monkeypatch, *, terminal):
    screen = Screen()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_console", console._Console(file=screen, force_terminal=terminal, markup=False))
    monkeypatch.setattr(console, "_display", console._Display())
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_FRAMES", 0.01)
    monkeypatch.setattr(console, "_SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_PLAIN_LINES", 0)
    return screen


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_activity_is_named_and_so_is_compiling(terminal, monkeypatch):
    screen = watch(monkeypatch, terminal=terminal)
    console.show_compilations()

    @jax.jit
    def slow_to_trace(x):
        with console.doing("Evaluating"):
            assert screen.shows("Evaluating (compiling")
        return x

    with console.doing("Reading [bold]\x1b[2J"):
        assert screen.shows(r"Reading [bold]\x1b[2J")
        slow_to_trace(1)
        with console.doing("Saving"):
            assert screen.shows("Saving")
    assert "Saving (compiling" not in screen.getvalue()


def test_bars_nest_and_the_cursor_comes_back_after_an_error(monkeypatch):
    screen = watch(monkeypatch, terminal=True)
    with pytest.raises(KeyError), console.Progress("step", 10, 3), console.Progress("batch", 4) as inner:
        inner.update(2, "loss 1.5")
        assert screen.shows("step 3/10") and screen.shows("batch 2/4  loss 1.5")
        raise KeyError
    assert screen.getvalue().rfind("\x1b[?25h") > screen.getvalue().rfind("\x1b[?25l") >= 0


def test_a_short_activity_leaves_nothing_in_a_log(monkeypatch):
    screen = watch(monkeypatch, terminal=False)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_PLAIN_LINES", 1000)
    with console.doing("Saving"):
        console._display._announce()
    assert screen.getvalue() == ""
