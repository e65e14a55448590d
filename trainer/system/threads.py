"""Runs users' functions beside the main thread. On daemon threads, one that hangs can't keep the process alive."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.system.time_limit import TimeIsUp

T = TypeVar("T")

_SECONDS_TO_ANSWER = 1
_ONE_LOOP = threading.Lock()  # `functools.cache` would let two threads each start one.


class _Background(threading.Thread):
    pass


class LoopIsBlocked(TimeIsUp):
    """A coroutine keeps the event loop to itself, so the others are late through no fault of their own."""


def started(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Runs the function on a new thread. A pool's threads would be waited for at exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    _Background(target=run, daemon=True).start()
    return future


def is_background() -> bool:
    """Whether this thread is one of `started`'s."""
    return isinstance(threading.current_thread(), _Background)


def result_within(future: concurrent.futures.Future[T], seconds: float | None) -> T:
    """Raises `TimeIsUp` if it takes longer. A `TimeoutError` could be the function's own."""
    if not concurrent.futures.wait([future], seconds).done:
        raise TimeIsUp
    return future.result()


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def awaited(result: Any, seconds: float | None) -> Any:
    """What a function gave or, if that is a coroutine, what it gives within so many seconds."""
    if not inspect.iscoroutine(result):
        return result
    with _ONE_LOOP:
        future = asyncio.run_coroutine_threadsafe(result, _event_loop())
    try:
        return result_within(future, seconds)
    except TimeIsUp:
        is_alive = threading.Event()
        _event_loop().call_soon_threadsafe(is_alive.set)
        if not is_alive.wait(_SECONDS_TO_ANSWER):
            raise LoopIsBlocked from None
        raise
    finally:
        future.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since an `async` function may keep a client that is bound to it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # A coroutine that exits must not take the others along.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
