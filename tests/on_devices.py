"""Calls a function in a process that has several virtual devices.

JAX fixes the number of devices as it starts. Tests that need the same number share a process, so a function must leave
no patch behind.
"""

import concurrent.futures
import functools
import multiprocessing

import jax

from tests.conftest import collect_garbage_rarely
from tests.toy import train_config


@functools.cache
def _process_with(devices):
    return concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_start_jax, initargs=(devices,)
    )


def _start_jax(devices):
    jax.config.update("jax_num_cpu_devices", devices)
    collect_garbage_rarely()


def on_devices(count, function, *arguments):
    """Returns what the function returns there, or raises what it raises."""
    try:
        return _process_with(count).submit(function, *arguments).result()
    except concurrent.futures.BrokenExecutor:
        _process_with.cache_clear()  # A crash must not fail the next test too.
        raise


def train_on_devices(count, name, workdir, *overrides):
    """Like `train_config`. Returns the share of the last state that one device holds."""
    return on_devices(count, _train, name, workdir, *overrides)


def _train(name, workdir, *overrides):
    _, state = train_config(name, workdir, *overrides)
    leaves = jax.tree.leaves(state)
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)
