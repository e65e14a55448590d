"""Calls all of a run's reward functions on a set of completions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from trainer.data.runner import Runner
from trainer.errors import TrainingError
from trainer.generation.scorer import RewardFunction, Scorer
from trainer.losses import advantages
from trainer.rl.reward_model import ModelReward
from trainer.system import hosts


@dataclasses.dataclass(frozen=True)
class Rewards:
    """A run's reward functions by name, with their weights `[K]`."""

    functions: Mapping[str, RewardFunction]
    weights: np.ndarray
    _sharded: dict[str, ModelReward] = dataclasses.field(default_factory=dict)

    def score(self, scorer: Scorer) -> tuple[np.ndarray, dict[str, float]]:
        """Returns each function's value for each of the N completions, `[N, K]`, and the metrics to log.

        Only the first host calls the functions, so the hosts agree even if a function is random. All of them run a
        reward model together.
        """
        values, models = self.missing(scorer), self._reward_models(scorer.model)
        for index, name in enumerate(self.functions):
            if name in models:
                values[:, index] = _call(scorer, name, models[name])

        def call_the_others() -> dict[str, float]:
            for index, (name, function) in enumerate(self.functions.items()):
                if name not in models:
                    values[:, index] = _call(scorer, name, function)
            return scorer.take_logged()

        logged = hosts.on_first(call_the_others)
        shared = multihost_utils.broadcast_one_to_all(values) if jax.process_count() > 1 else values
        rewards = np.asarray(shared, np.float64)
        return rewards, logged | self.metrics(rewards)

    def missing(self, scorer: Scorer) -> np.ndarray:
        return np.full((len(scorer.rows), len(self.functions)), np.nan, np.float32)

    def metrics(self, rewards: np.ndarray) -> dict[str, float]:
        mean, deviation = _mean_and_deviation(self.totals(rewards))
        metrics = {"reward": mean, "reward_std": deviation}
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
                _call(scorer, name, function)

    def describe(self, rewards: np.ndarray, scorer: Scorer) -> list[dict[str, Any]]:
        """What `rollouts.jsonl` says of each completion's rewards."""
        extra = {name: column for name, column in scorer.extra_columns.items() if len(column) == len(rewards)}
        lines = []
        for index, total in enumerate(self.totals(rewards)):
            by_name = dict(zip(self.functions, map(_or_none, rewards[index]), strict=True))
            line: dict[str, Any] = {"reward": _or_none(total), "rewards": by_name}
            if extra:
                line["extra"] = {name: _plain(column[index]) for name, column in extra.items()}
            lines.append(line)
        return lines

    def _reward_models(self, model: Runner | None) -> dict[str, ModelReward]:
        """The reward models on the mesh of `model`. Training and evaluation share one copy of their weights."""
        for name, function in self.functions.items():
            if isinstance(function, ModelReward) and model is not None and name not in self._sharded:
                self._sharded[name] = function._beside(model)
        return self._sharded


def _call(scorer: Scorer, name: str, function: RewardFunction) -> np.ndarray:
    field = f"train_ds.rewards.{name}"
    values = scorer.each(field, scorer.call(field, function))
    for value, row in zip(values, scorer.rows, strict=True):
        if abs(value) > np.finfo(np.float32).max:
            raise TrainingError(f"{field} returned {value} for {row.place}. A reward must be finite, or None.")
    return values


def length_metrics(lengths: Sequence[int], ended: Sequence[bool]) -> dict[str, float]:
    """The lengths of all completions, and of those that ended before `max_new_tokens` cut them."""
    metrics = {"completions/clipped_ratio": 1 - float(np.mean(ended))}
    ended_lengths = [length for length, has_ended in zip(lengths, ended, strict=True) if has_ended]
    for kind, values in {"length": lengths, "terminated_length": ended_lengths}.items():
        values = values or [0]
        metrics[f"completions/mean_{kind}"] = float(np.mean(values))
        metrics[f"completions/min_{kind}"] = float(min(values))
        metrics[f"completions/max_{kind}"] = float(max(values))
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
