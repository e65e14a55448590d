"""A lock for a bucket, which has none: an object that its holder writes again and again, and that expires otherwise."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from trainer.errors import ConfigError, StorageError
from trainer.system import console, files

SECONDS_BETWEEN_RENEWALS = 10.0
_RENEWALS_UNTIL_EXPIRY = 6


class _Lease(NamedTuple):
    holder: str
    renewed: float


@contextlib.contextmanager
def holding(file: epath.Path, refusal: str) -> Iterator[None]:
    """Holds the lease in `file`. If another process has it, raises a `ConfigError` with `refusal`."""
    _wait_for_expiry(file, refusal)
    holder = uuid.uuid4().hex
    _write(file, holder)
    time.sleep(SECONDS_BETWEEN_RENEWALS / 10)  # Of two launches that write at once, the later one wins.
    if _holder(file) != holder:
        raise ConfigError(refusal)
    released = threading.Event()
    renewing = threading.Thread(target=_renew, args=(file, holder, released), daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(OSError):  # It then expires.
            file.unlink()


def is_held(file: epath.Path) -> bool:
    """Whether the lease was renewed lately, going by the clocks of both machines."""
    lease = _read(file)
    return lease is not None and time.time() - lease.renewed < _RENEWALS_UNTIL_EXPIRY * SECONDS_BETWEEN_RENEWALS


def _wait_for_expiry(file: epath.Path, refusal: str) -> None:
    """Watches a lease until it is renewed or has expired. That needs no agreement between clocks."""
    if (first := _read(file)) is None:
        return
    seconds = _RENEWALS_UNTIL_EXPIRY * SECONDS_BETWEEN_RENEWALS
    console.say(f"Waiting up to {seconds:g} seconds to see if another launch is still using {file.parent}.")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and (latest := _read(file)) is not None:
        if latest != first:
            raise ConfigError(refusal)
        time.sleep(SECONDS_BETWEEN_RENEWALS / 10)


def _renew(file: epath.Path, holder: str, released: threading.Event) -> None:
    while not released.wait(SECONDS_BETWEEN_RENEWALS):
        with contextlib.suppress(StorageError):  # The next renewal tries again.
            if _holder(file) not in (holder, None):
                # This process was suspended or cut off for too long. An orderly end would save over the other's work.
                console.say(f"Another launch has taken over {file.parent}, so this one ends.")
                os._exit(1)
            _write(file, holder)


def _write(file: epath.Path, holder: str) -> None:
    files.write_atomically(file, f"{holder} {time.time():.3f}".encode())


def _read(file: epath.Path) -> _Lease | None:
    try:
        holder, renewed = files.read(file).decode().split()
    except FileNotFoundError:
        return None
    return _Lease(holder, float(renewed))


def _holder(file: epath.Path) -> str | None:
    lease = _read(file)
    return None if lease is None else lease.holder
