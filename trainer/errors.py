"""Errors that the command line prints without a traceback."""

import contextlib
import difflib
import signal
from collections.abc import Iterable, Iterator

__all__ = ["ConfigError", "DataError", "ModelError", "TrainingError", "UserError"]

_MOST_NAMES_LISTED = 20


class UserError(ValueError):
    """A mistake in flags, config or data. The command exits with status 2."""


class ConfigError(UserError):
    """A field, key or flag is wrong."""


class DataError(UserError):
    """A data file or one of its rows is wrong."""


class ModelError(UserError):
    """A pretrained model can't be found, read or reproduced faithfully."""


class NoTokenizer(ModelError):
    """A model's folder has no tokenizer that can be loaded."""


class TrainingError(RuntimeError):
    """A valid run can't go on. The command exits with status 1."""


class StorageError(TrainingError):
    """A file could not be read or written. That says nothing about its contents."""


def stop_signals() -> list[signal.Signals]:
    """The signals that end a run. Windows has no SIGHUP, and under `nohup` it stays ignored."""
    hangup = getattr(signal, "SIGHUP", None)
    hangups = [hangup] if hangup and signal.getsignal(hangup) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *hangups]


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. The command exits with status 128 plus the signal's number."""

    def __init__(self, signal_number: int, message: str = "Interrupted.", *, forced: bool = False) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.forced = forced  # Raised in the middle of something, so there is no state fit to save.


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Puts the name of a config field before the message of any `UserError` raised inside."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{field}: {error}") from None


def check_at_least_one(owner: object, *fields: str) -> None:
    """Raises for the first of these fields that is set and below 1."""
    for name in fields:
        if (value := getattr(owner, name)) is not None and value < 1:
            raise ConfigError(f"{name} must be at least 1, not {value}.")


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence with the valid name nearest to `name`, or with the valid names if none is near."""
    names = [str(choice) for choice in choices]
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There is nothing to choose from."
    listed = ", ".join(map(repr, names[:_MOST_NAMES_LISTED]))
    return f"Choose from {listed}{', ...' if len(names) > _MOST_NAMES_LISTED else '.'}"
