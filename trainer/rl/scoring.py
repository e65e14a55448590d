"""Calls all of a run's reward functions on a set of completions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from trainer.errors import TrainingError
from trainer.losses import advantages
from trainer.metrics.rewards import RewardFunction, Scorer
from trainer.rl.reward_model import ModelReward
from trainer.system import hosts


@dataclasses.dataclass(frozen=True)
class Rewards:
    """A run's reward functions by name, with their weights `[K]`."""

    functions: Mapping[str, RewardFunction]
    weights: np.ndarray

    def score(self, scorer: Scorer) -> tuple[np.ndarray, dict[str, float]]:
        """Returns each function's value for each of the N completions, `[N, K]`, and the metrics to log.

        Only the first host calls the functions, so the hosts agree even if a function is random.
        """
        values = self.missing(scorer)

        def compute() -> dict[str, float]:
            values[:] = np.transpose([self._call(scorer, name) for name in self.functions])
            return {name: float(np.mean(each)) for name, each in scorer.logged.items()}

        logged = hosts.on_first(compute)
        shared = multihost_utils.broadcast_one_to_all(values) if jax.process_count() > 1 else values
        rewards = np.asarray(shared, np.float64)
        return rewards, logged | self.metrics(rewards)

    def missing(self, scorer: Scorer) -> np.ndarray:
        return np.full((len(scorer.rows), len(self.functions)), np.nan, np.float32)

    def metrics(self, rewards: np.ndarray) -> dict[str, float]:
        metrics = dict(zip(("reward", "reward_std"), _mean_and_deviation(self.totals(rewards)), strict=True))
        for name, column in zip(self.functions, rewards.T, strict=True):
            metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_deviation(column)
        metrics["frac_unrewarded"] = float(np.isnan(rewards).all(1).mean())
        return metrics

    def totals(self, rewards: np.ndarray) -> np.ndarray:
        return advantages.total(rewards, self.weights)

    def check(self, scorer: Scorer) -> None:
        """Calls each function once. A reward model is checked without its weights."""
        for name, function in self.functions.items():
            if isinstance(function, ModelReward):
                function.check([row.prompt for row in scorer.rows])
            else:
                self._call(scorer, name)

    def describe(self, rewards: np.ndarray, scorer: Scorer) -> list[dict[str, Any]]:
        """What `rollouts.jsonl` says of each completion's rewards."""
        extra = {name: column for name, column in scorer.extra_columns.items() if len(column) == len(rewards)}
        return [
            {
                "reward": _or_none(total),
                "rewards": dict(zip(self.functions, map(_or_none, values), strict=True)),
                **({"extra": {name: _plain(column[index]) for name, column in extra.items()}} if extra else {}),
            }
            for index, (total, values) in enumerate(zip(self.totals(rewards), rewards, strict=True))
        ]

    def _call(self, scorer: Scorer, name: str) -> np.ndarray:
        field = f"train_ds.rewards.{name}"
        values = scorer.each(field, scorer.call(field, self.functions[name]))
        for value, row in zip(values, scorer.rows, strict=True):
            if abs(value) > np.finfo(np.float32).max:
                raise TrainingError(f"{field} returned {value} for {row.place}. A reward must be finite, or None.")
        return values


def length_metrics(lengths: Sequence[int], ended: Sequence[bool]) -> dict[str, float]:
    """The lengths of all completions, and of those that ended before `max_new_tokens` cut them."""
    metrics = {"completions/clipped_ratio": 1 - float(np.mean(ended))}
    for kind, values in {"length": np.array(lengths), "terminated_length": np.compress(ended, lengths)}.items():
        for name in ("mean", "min", "max"):
            metrics[f"completions/{name}_{kind}"] = float(getattr(values, name)()) if len(values) else 0.0
    return metrics


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    return advantages.mean(values).item(), advantages.deviation(values).item()


def _or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _plain(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return _or_none(value)
    return value if isinstance(value, str | int | None) else str(value)
