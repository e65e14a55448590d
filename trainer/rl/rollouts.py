"""The pipeline of reinforcement learning. Its feed is in `rounds.py`."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from trainer.core.marks import MayChange
from trainer.data.chat.columns import TEXT_COLUMNS
from trainer.data.chat.pretokenized import is_pretokenized
from trainer.data.chat.rows import Row
from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.feed import Feed
from trainer.data.predictors import Predictor, language_model_params
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.chat_encoder import ChatEncoder
from trainer.data.tasks.prompts import QUESTION_COLUMNS, Prompt, Prompts, QuestionEncoder
from trainer.data.token_pipeline import tokenizer_of
from trainer.errors import ConfigError, DataError, check_at_least_one
from trainer.rl.agent import Agent
from trainer.rl.environments import AgentSettings, Environments
from trainer.rl.episodes import last_text, last_turn
from trainer.rl.responding import EMPTY_PROMPT, lacks_question
from trainer.rl.rewards import check_solution, math_accuracy
from trainer.rl.rounds import RolloutFeed
from trainer.rl.scoring import RewardFunction, Rewards, as_trial, column_value
from trainer.sampling.settings import SamplingSettings

__all__ = ["Rollouts"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollouts(AgentSettings, SamplingSettings, Prompts):
    """Samples a group of completions for each prompt from the current weights, and rewards them.

    `batch_size` counts prompts, and `max_length` limits a prompt alone. The completions of one batch of prompts are a
    *round*. Train on it with `trainer.losses.GRPO` or `trainer.losses.RLOO`. With tools or an environment, a
    completion is an *episode* of several turns, and `max_new_tokens` limits all of them and their replies together.

    Attributes:
        rewards: Functions by name, with the signature of TRL's reward functions. Each returns a number or `None` for
            each completion. A string stands for the `ModelReward` of that hub name or folder, and `None` turns a
            reward off. There may be none if the environment gives a reward.
        reward_weights: The weights of some of the rewards, by name. The others have a weight of 1.
        num_generations: The number of completions of each prompt, at least 2.
        temperature: Divides the logits, both for sampling and in the loss. The filters apply only to sampling.
        num_iterations: The number of updates that are made from each round.
        mask_truncated_completions: Whether completions that were cut are left out of the loss. Their rewards still
            count in their groups.
        sampling_batch_size: The most completions in progress at once. It changes only speed and memory.
        reward_timeout: The seconds that one reward function may take for a round, or `None` for no limit. It also
            limits each call of an environment's `reset`, `step` and `get_reward`.

    Example:
        >>> def short(completion_ids, **columns):
        ...     return [-len(ids) for ids in completion_ids]
        >>> rollouts = trainer.rl.Rollouts(source=[{"prompt": "Hello"}], batch_size=4, rewards={"short": short})
        >>> rollouts.num_generations
        8
    """

    _knows_of_streams: ClassVar[bool] = True

    rewards: Mapping[str, RewardFunction | str | None] = dataclasses.field(default_factory=dict)
    reward_weights: Mapping[str, float] = dataclasses.field(default_factory=dict)
    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    num_iterations: int = 1
    mask_truncated_completions: bool = False
    sampling_batch_size: MayChange[int | None] = None
    reward_timeout: MayChange[float | None] = 600.0

    def __post_init__(self) -> None:
        Prompts.__post_init__(self)
        check_at_least_one(self, "num_iterations", "sampling_batch_size")
        if self.num_generations < 2:
            raise ConfigError(f"num_generations must be at least 2 to compare them, not {self.num_generations}.")
        for name in ("temperature", "reward_timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} must be above 0, not {value}.")
        SamplingSettings.__post_init__(self)
        AgentSettings.__post_init__(self)
        if not isinstance(self.rewards, Mapping):
            raise ConfigError("rewards must be a dictionary of reward functions, by name.")
        if not isinstance(self.reward_weights, Mapping):
            raise ConfigError("reward_weights must be a dictionary of numbers, by the names in rewards.")
        for name, weight in self.reward_weights.items():
            if not math.isfinite(weight):
                raise ConfigError(f"reward_weights.{name} must be finite, not {weight}.")
        if not self._factories:  # An environment is made only when the data is read.
            _ = self._weighted_rewards
        if self.num_workers:
            raise ConfigError("num_workers would do nothing, since the model itself makes these batches.")

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        if not self._is_agent:
            return QuestionEncoder(**self._chat_settings())
        settings: dict[str, Any] = {**self._chat_settings(), "use_chat_template": True}
        return _AgentEncoder(**settings, environments=self._environments)

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        if self._grades_math:
            check_solution(column_value(record.values, "solution"))
        _ = self._agent  # It says better than a row's error what the chat template lacks.
        if self._is_agent and is_pretokenized(record, "input_ids"):
            raise DataError("an agent's prompt is a chat, and can't be given as `input_ids`.")
        examples = super().encode(record, tally)
        return map(self._grouped_by_task, examples) if self._factories else examples

    @property
    def grouped_by(self) -> str:  # type: ignore[override]
        """What the rows that are held out together have in common."""
        return "task" if self._factories else super().grouped_by

    def feed(self, train: Dataset) -> Feed:
        return RolloutFeed(train, self.training_data(train))

    def show(self, example: Example) -> str:
        """With an environment, it shows the prompt after a `reset`."""
        if not self._factories:
            return super().show(example)
        with as_trial("a row of the data"):
            (row,) = self._agent.start([Prompt.of(example)], is_trial=True).rows
        return self.loaded_tokenizer.decode(row.ids)

    def predictor(self, model: Runner) -> Predictor:
        """An agent plays an episode for each row, by default within the limits of its training."""
        if not self._is_agent:
            return super().predictor(model)
        options = {**self._episode_limits, **model.sampling_options}
        seed, numbers = options.pop("seed", 0), itertools.count()
        sampler = model.sampler(self.loaded_tokenizer, SamplingSettings(**options))

        def run(rows: Sequence[Prompt]) -> list[dict[str, Any]]:
            params, own_numbers = language_model_params(model), [next(numbers) for _ in rows]
            return [
                {
                    "text": last_text([last_turn(each.messages)]),
                    "ended": not each.is_cut,
                    "messages": each.messages,
                    "ending": each.ending.value,
                    "rewards": each.rewards,
                }
                for each in self._agent.play(sampler, params, rows, 1, seed=seed, numbers=own_numbers)
            ]

        def encode(record: Record, tally: Tally) -> Prompt:
            return self._prompt_of(self._transformed(record), tally)

        return Predictor(
            encode=encode, run=run, batch_size=self.batch_size * self.num_generations, column="prompt", generates=True
        )

    def _grouped_by_task(self, example: Example) -> Example:
        """Rows of one prompt may be different tasks. The held-out split keeps the rows of a task together."""
        row = Prompt.of(example)
        task = self._environments.task_columns(row.columns, has_prompt=not lacks_question(row.prompt))
        return dataclasses.replace(example, group=json.dumps([example.group, task], sort_keys=True))

    def _prompt_of(self, record: Record, tally: Tally) -> Prompt:
        for example in self._with_images(self._encode_text, record, tally):
            return Prompt.of(example)
        raise DataError(f"the prompt is empty, or has more than max_length={self.max_length} tokens.")

    @functools.cached_property
    def _environments(self) -> Environments:
        with as_trial("one of each environment"):
            return Environments(self, self.reward_timeout)

    @functools.cached_property
    def _agent(self) -> Agent:
        return Agent(self.chat_encoder, self._environments)

    @functools.cached_property
    def _weighted_rewards(self) -> Rewards:
        names = self._environments.reward_names.values() if self._factories else ()
        return Rewards(self.rewards, self.reward_weights, names)

    @property
    def _episode_limits(self) -> dict[str, Any]:
        """The sampling settings that an agent keeps outside training, unless it is given others."""
        return {"max_new_tokens": self.max_new_tokens, "stop": self.stop}

    @property
    def _grades_math(self) -> bool:
        return math_accuracy in self.rewards.values()

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self._grades_math


def agent_of(pipeline: object) -> Agent:
    """What plays a pipeline's episodes. Only those of `Rollouts` can have more than one turn."""
    if isinstance(pipeline, Rollouts):
        return pipeline._agent
    return Agent(ChatEncoder(tokenizer=tokenizer_of(pipeline), images=getattr(pipeline, "images", None)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AgentEncoder(QuestionEncoder):
    """Shows the tools in each prompt, so that `max_length` counts them. With an environment, a row needs no prompt."""

    environments: Environments

    @property
    def key(self) -> dict[str, object]:
        return super().key | {"environments": self.environments.key}

    def read_prompt(self, record: Record, tally: Tally) -> Row:
        if self.environments.settings._factories and not any(map(record.has, (*TEXT_COLUMNS, *QUESTION_COLUMNS))):
            record = dataclasses.replace(record, values=record.values | {"prompt": EMPTY_PROMPT})
        row = super().read_prompt(self.environments.without_tools(record), tally)
        return dataclasses.replace(row, variables=self.environments.with_tools(row.variables, record.values))

    def _has_empty_message(self, row: Row) -> bool:
        return not self.environments.settings._factories and super()._has_empty_message(row)  # `reset` may fill it.
