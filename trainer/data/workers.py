"""Maps a function over items in other processes. Batches, streamed rows and cached examples are all made this way."""

import collections
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import multiprocessing.queues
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

_CHUNKS_AHEAD_PER_WORKER = 2

T = TypeVar("T")
U = TypeVar("U")


def in_workers(batches: grain.MapDataset, num_workers: int) -> Iterator[Batch]:
    """Gives the batches in their order. Each is made whole by one process, so their number changes no result."""
    numbers = iter(range(len(batches)))
    with contextlib.closing(map_in_workers(batches.__getitem__, numbers, num_workers, chunk_size=1)) as made:
        yield from itertools.islice(made, len(batches) - 1)
        last = next(made)
    yield last  # Nobody asks for a batch after it, so the workers are stopped first.


def map_in_workers(
    function: Callable[[T], U], items: Iterator[T], num_workers: int, *, chunk_size: int = 16
) -> Generator[U, None, None]:
    """Like `map`, with the calls made ahead in other processes. Only this process reads `items`."""
    if not num_workers:
        yield from map(function, items)
        return
    chunks = iter(lambda: list(itertools.islice(items, chunk_size)), [])
    with _pool(function, num_workers) as pool:
        futures = (pool.submit(_map_chunk, chunk) for chunk in chunks)
        running = collections.deque(itertools.islice(futures, _CHUNKS_AHEAD_PER_WORKER * num_workers))
        while running:
            yield from running.popleft().result()
            running.extend(itertools.islice(futures, 1))


@contextlib.contextmanager
def _pool(function: Callable[[T], U], num_workers: int) -> Iterator[concurrent.futures.Executor]:
    """Starts processes that each get `function` once, since it may hold all the data."""
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:  # An object may refuse with any error: a lock between processes gives a RuntimeError.
        raise ConfigError(
            f"num_workers sends the data and transforms to other processes, and that failed: {error}"
        ) from None
    context = multiprocessing.get_context("spawn")
    # Not an argument of `_start_worker`: sending a large one to a process that dies as it starts would hang.
    functions = context.Queue()
    functions.cancel_join_thread()
    for _ in range(num_workers):
        functions.put(pickled)
    pool = concurrent.futures.ProcessPoolExecutor(num_workers, context, _start_worker, (_config_files(), functions))
    try:
        yield pool
    except concurrent.futures.BrokenExecutor:
        raise TrainingError(
            "a data worker has died. A script that sets num_workers must start training under "
            '`if __name__ == "__main__":`. If yours does, the worker may have run out of memory.'
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
        functions.close()


def _config_files() -> dict[str, str]:
    """The file of each config module that has been loaded."""
    modules = list(sys.modules.items())
    return {name: str(module.__file__) for name, module in modules if name.startswith(CONFIG_MODULE_PREFIX)}


def _start_worker(config_files: Mapping[str, str], functions: multiprocessing.queues.Queue) -> None:
    jax.config.update("jax_platforms", "cpu")  # The accelerators belong to the parent.
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C is for the parent, which needs its workers until it has saved.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name, file in config_files.items():  # A transform may be defined in a config file, which can't be imported.
        if os.path.exists(file):
            run_file(Path(file), name)
    vars(multiprocessing.current_process())["function"] = pickle.loads(functions.get())


def _map_chunk(items: list[Any]) -> list[Any]:
    """Runs in a worker, whose process object holds its function."""
    function = vars(multiprocessing.current_process())["function"]
    return [function(item) for item in items]


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
