"""The pipeline of reinforcement learning: prompts, how to sample from them, and how to reward the samples."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.feed import Feed
from trainer.data.readers import Record
from trainer.data.tasks.prompts import Prompts
from trainer.errors import ConfigError, suggest
from trainer.generation.scorer import RewardFunction, column_value
from trainer.rl.feed import RolloutFeed, RoundSettings
from trainer.rl.reward_model import ModelReward
from trainer.rl.rewards import check_solution, math_accuracy
from trainer.rl.scoring import Rewards

__all__ = ["Rollouts"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollouts(RoundSettings, Prompts):
    """Samples a group of completions for each prompt from the current weights, and rewards them.

    `batch_size` counts prompts, and `max_length` limits a prompt alone. The completions of one batch of prompts are a
    *round*. Train on it with `trainer.losses.GRPO` or `trainer.losses.RLOO`.

    Attributes:
        rewards: Functions by name, with the signature of TRL's reward functions. Each returns a number or `None` for
            each completion. A string stands for the `ModelReward` of that hub name or folder, and `None` turns a
            reward off.
        reward_weights: The weights of some of the rewards, by name. The others have a weight of 1.

    Example:
        >>> def short(completion_ids, **columns):
        ...     return [-len(ids) for ids in completion_ids]
        >>> rollouts = trainer.rl.Rollouts(source=[{"prompt": "Hello"}], batch_size=4, rewards={"short": short})
        >>> rollouts.num_generations
        8
    """

    can_stream: ClassVar[bool] = False

    rewards: Mapping[str, RewardFunction | str | None] = dataclasses.field(default_factory=dict)
    reward_weights: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        Prompts.__post_init__(self)
        RoundSettings.__post_init__(self)
        if not isinstance(self.rewards, Mapping) or not any(reward is not None for reward in self.rewards.values()):
            raise ConfigError("rewards must be a dictionary with at least one reward function, by name.")
        if not isinstance(self.reward_weights, Mapping):
            raise ConfigError("reward_weights must be a dictionary of numbers, by the names in rewards.")
        for name, weight in self.reward_weights.items():
            if name not in self.rewards:
                raise ConfigError(f"reward_weights: there is no reward {name!r}. {suggest(name, self.rewards)}")
            if not math.isfinite(weight):
                raise ConfigError(f"reward_weights.{name} must be finite, not {weight}.")
        if self.num_workers:
            raise ConfigError("num_workers would do nothing, since the model itself makes these batches.")

    @functools.cached_property
    def _weighted_rewards(self) -> Rewards:
        functions: dict[str, RewardFunction] = {}
        for name, reward in self.rewards.items():
            if reward is not None:
                functions[name] = ModelReward(reward) if isinstance(reward, str) else reward
        return Rewards(functions, np.array([self.reward_weights.get(name, 1.0) for name in functions]))

    @property
    def _grades_math(self) -> bool:
        return math_accuracy in self.rewards.values()

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        if self._grades_math:
            check_solution(column_value(record.values, "solution"))
        return super().encode(record, tally)

    def feed(self, train: Dataset) -> Feed:
        return RolloutFeed(train, self, self._weighted_rewards)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self._grades_math
