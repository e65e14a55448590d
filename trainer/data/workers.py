"""Makes batches in other processes."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import grain
import jax

from trainer.config.loading import CONFIG_MODULE_PREFIX, run_file
from trainer.data.feed import Batch
from trainer.errors import ConfigError, TrainingError

_ON_THE_MAIN_THREAD = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
_ITEMS_AT_ONCE = 16
_NOT_SENT = "num_workers sends the data and transforms to other processes, and that failed: {}"
_WORKER_DIED = (
    "a data worker has died. A script that sets num_workers must start training under "
    '`if __name__ == "__main__":`. If yours does, the worker may have run out of memory.'
)

T = TypeVar("T")
U = TypeVar("U")


def in_workers(batches: grain.MapDataset, num_workers: int) -> Iterator[Batch]:
    """Gives the batches in their order. Each is made whole by one process, so their number changes no result."""
    options = grain.MultiprocessingOptions(num_workers=num_workers, per_worker_buffer_size=2)
    prefetched = batches.to_iter_dataset(_ON_THE_MAIN_THREAD).mp_prefetch(
        options, functools.partial(_start, _configs())
    )
    try:
        with contextlib.closing(iter(prefetched)) as iterator:
            yield from itertools.islice(iterator, len(batches) - 1)
            last = next(iterator)
        yield last  # Nobody asks for a batch after it, so the workers are stopped first.
    except Exception as error:
        if isinstance(error, pickle.PicklingError) or "cannot be pickled" in str(getattr(error, "__notes__", "")):
            raise ConfigError(_NOT_SENT.format(error)) from None
        if isinstance(error, RuntimeError) and "Worker process" in str(error):
            raise TrainingError(_WORKER_DIED) from None
        raise


def map_in_workers(function: Callable[[T], U], items: Iterator[T], num_workers: int) -> Generator[U, None, None]:
    """Like `map`, with the calls made ahead in other processes. grain's workers would each read all `items`."""
    if not num_workers:
        yield from map(function, items)
        return
    context, setup = multiprocessing.get_context("spawn"), (_configs(), _pickled(function))
    pool = concurrent.futures.ProcessPoolExecutor(num_workers, context, _start_with_function, setup)
    chunks = iter(lambda: list(itertools.islice(items, _ITEMS_AT_ONCE)), [])
    try:
        futures = (pool.submit(_call, chunk) for chunk in chunks)
        running = collections.deque(itertools.islice(futures, 2 * num_workers))
        while running:
            yield from running.popleft().result()
            running.extend(itertools.islice(futures, 1))
    except concurrent.futures.BrokenExecutor:
        raise TrainingError(_WORKER_DIED) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _pickled(function: object) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(_NOT_SENT.format(error)) from None


_function: list[Callable[[Any], Any]] = []


def _start_with_function(configs: Mapping[str, str], function: bytes) -> None:
    _start(configs, 0, 0)
    _function.append(pickle.loads(function))


def _call(items: list[Any]) -> list[Any]:
    return list(map(_function[0], items))


def _configs() -> dict[str, str]:
    """The file of each config module that has been loaded."""
    modules = list(sys.modules.items())
    return {name: str(module.__file__) for name, module in modules if name.startswith(CONFIG_MODULE_PREFIX)}


def _start(configs: Mapping[str, str], index: int, count: int) -> None:
    jax.config.update("jax_platforms", "cpu")  # The accelerators belong to the parent.
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C is for the parent, which needs its workers until it has saved.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name, file in configs.items():  # A transform may be defined in a config file, which can't be imported.
        if os.path.exists(file):
            run_file(Path(file), name)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
