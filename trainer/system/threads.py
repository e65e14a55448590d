"""Runs users' functions beside the main thread. On daemon threads, one that hangs can't keep the process alive."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.system.time_limit import TimeIsUp

T = TypeVar("T")

_ONE_LOOP = threading.Lock()  # `functools.cache` would let two threads each start one.


class Worker:
    """A thread that runs functions one after another. It ends when they are done and nobody refers to it."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(job)
        return future


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()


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
