"""Refuses a schedule that would be logged although nothing follows it."""

import collections
import gc
import types
from collections.abc import Iterator

from trainer.errors import ConfigError
from trainer.train.experiment import Experiment


def check_schedules_are_used(trainer: Experiment) -> None:
    """A function is used if a part of the trainer holds it, however deep. A number leaves no such trace."""
    parts = [trainer.optimizer, trainer.train_losses, trainer.trainstep, trainer.callbacks, trainer.train_ds]
    for name, schedule in trainer.schedules.items():
        alike = (held for held in _everything_in(parts) if type(held) is type(schedule))
        if callable(schedule) and schedule not in alike:
            raise ConfigError(
                f"nothing uses schedules.{name}, so it would only be logged. Give it to the optimizer or a loss, as "
                f"cfg.ref.schedules[{name!r}] in a config, or take it out of `schedules`."
            )


def _everything_in(parts: list[object]) -> Iterator[object]:
    """Yields the nearest objects first. An optimizer keeps its arguments only in closures, which this looks into."""
    waiting, seen = collections.deque(parts), set()
    while waiting:
        if id(holder := waiting.popleft()) in seen or isinstance(holder, types.ModuleType):
            continue
        seen.add(id(holder))
        yield holder
        if isinstance(holder, types.FunctionType):  # Of its module's names, it holds only those that it mentions.
            waiting.extend(holder.__globals__.get(name) for name in holder.__code__.co_names)
            waiting.extend(held for held in gc.get_referents(holder) if held is not holder.__globals__)
        else:
            waiting.extend(gc.get_referents(holder))
