"""Makes batches in other processes, with grain."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import grain
import jax

from trainer.config.loading import CONFIG_MODULE_PREFIX, run_file
from trainer.data.feed import Batch
from trainer.errors import ConfigError, TrainingError

_ON_THE_MAIN_THREAD = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def in_workers(batches: grain.MapDataset, num_workers: int) -> Iterator[Batch]:
    """Gives the batches in their order. Each is made whole by one process, so their number changes no result."""
    configs = {
        name: str(module.__file__)
        for name, module in list(sys.modules.items())
        if name.startswith(CONFIG_MODULE_PREFIX)
    }
    options = grain.MultiprocessingOptions(num_workers=num_workers, per_worker_buffer_size=2)
    prefetched = batches.to_iter_dataset(_ON_THE_MAIN_THREAD).mp_prefetch(options, functools.partial(_start, configs))
    try:
        with contextlib.closing(iter(prefetched)) as iterator:
            yield from itertools.islice(iterator, len(batches) - 1)
            last = next(iterator)
        yield last  # Nobody asks for a batch after it, so the workers are stopped first.
    except Exception as error:
        if isinstance(error, pickle.PicklingError) or "cannot be pickled" in str(getattr(error, "__notes__", "")):
            raise ConfigError(
                f"num_workers={num_workers} sends the data and transforms to other processes, and that failed: {error}"
            ) from None
        if isinstance(error, RuntimeError) and "Worker process" in str(error):
            raise TrainingError(
                "a data worker has died. A script that sets num_workers must start training under "
                '`if __name__ == "__main__":`. If yours does, the worker may have run out of memory.'
            ) from None
        raise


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
