"""Interrupts Python code that takes too long, without moving it off the main thread."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TimeIsUp(BaseException):
    """Raised inside the code that took too long. An `except Exception` there does not swallow it."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises `TimeIsUp` in the block after `seconds`. It needs signals, so it works on the main thread under POSIX."""
    thread = threading.current_thread()
    if seconds is None or thread is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        yield
        return
    # Not SIGALRM, which the code in the block may well use for time limits of its own.
    number, finished = signal.SIGVTALRM, threading.Event()

    def interrupt(*_: object) -> None:
        if not finished.is_set():
            raise TimeIsUp

    def watch(wait: float) -> None:
        while not finished.wait(wait):
            signal.pthread_kill(thread.ident or 0, number)
            wait = 1  # A bare `except:` may have caught it.

    previous, watcher = signal.signal(number, interrupt), threading.Thread(target=watch, args=(seconds,), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        signal.signal(number, previous)
