"""The pipeline of reinforcement learning, and its feed, which samples a round, rewards it and computes advantages."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from trainer.core.marks import MayChange
from trainer.core.microbatches import each_microbatch
from trainer.data.dataset import CONSUMED, Dataset, IndexedFeed
from trainer.data.example import Example, Tally
from trainer.data.feed import Batch, Feed, Launch, PendingBatch, Position
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.prompts import Prompt, Prompts
from trainer.errors import ConfigError, TrainingError, check_at_least_one, suggest
from trainer.losses.policy import PolicyLoss
from trainer.models.decoder.model import as_decoder
from trainer.rl.groups import GroupBatcher, Rollout
from trainer.rl.rewards import check_solution, math_accuracy
from trainer.rl.scoring import (
    ColumnPath,
    RewardFunction,
    Rewards,
    Scorer,
    TrainerState,
    as_trial,
    column_value,
    columns_of,
    length_metrics,
)
from trainer.rl.turns import Turn, sample_turns, stand_in_turns
from trainer.sampling.settings import SamplingSettings
from trainer.system import files, hosts
from trainer.train.state import TrainState

__all__ = ["Rollouts"]

_OLD, _REFERENCE = "old_log_probs", "reference_token_log_probs"
_KEYS = {_OLD: "preds.scores.log_prob", _REFERENCE: "frozen_preds.reference.scores.log_prob"}

_ROUNDS_BEFORE_FIRST_NOTE = 3
_ROUNDS_BETWEEN_NOTES = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollouts(SamplingSettings, Prompts):
    """Samples a group of completions for each prompt from the current weights, and rewards them.

    `batch_size` counts prompts, and `max_length` limits a prompt alone. The completions of one batch of prompts are a
    *round*. Train on it with `trainer.losses.GRPO` or `trainer.losses.RLOO`.

    Attributes:
        rewards: Functions by name, with the signature of TRL's reward functions. Each returns a number or `None` for
            each completion. A string stands for the `ModelReward` of that hub name or folder, and `None` turns a
            reward off.
        reward_weights: The weights of some of the rewards, by name. The others have a weight of 1.
        num_generations: The number of completions of each prompt, at least 2.
        temperature: Divides the logits, both for sampling and in the loss. The filters apply only to sampling.
        num_iterations: The number of updates that are made from each round.
        mask_truncated_completions: Whether completions that were cut are left out of the loss. Their rewards still
            count in their groups.
        sampling_batch_size: The most completions in progress at once. It changes only speed and memory.
        reward_timeout: The seconds that one reward function may take for a round, or `None` for no limit.

    Example:
        >>> def short(completion_ids, **columns):
        ...     return [-len(ids) for ids in completion_ids]
        >>> rollouts = trainer.rl.Rollouts(source=[{"prompt": "Hello"}], batch_size=4, rewards={"short": short})
        >>> rollouts.num_generations
        8
    """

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
        return Rewards(self.rewards, self.reward_weights)

    @property
    def _grades_math(self) -> bool:
        return math_accuracy in self.rewards.values()

    def encode(self, record: Record, tally: Tally) -> Iterable[Example]:
        if self._grades_math:
            check_solution(column_value(record.values, "solution"))
        return super().encode(record, tally)

    def feed(self, train: Dataset) -> Feed:
        return RolloutFeed(train)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self._grades_math


class _Round(TypedDict):
    """All that the updates need of a round. A checkpoint keeps it until its last update has been made."""

    prompts: list[list[int]]
    rollouts: list[Rollout]
    skipped_tokens: int
    skipped_completions: int
    metrics: dict[str, float]


class RolloutFeed(Feed):
    """Takes the prompts in the order of an `IndexedFeed`. An epoch has `num_iterations` updates for each round."""

    def __init__(self, dataset: Dataset[Rollouts]) -> None:
        prompts = IndexedFeed(dataset)
        self.batch_size, self.fingerprint = prompts.batch_size, prompts.fingerprint
        self.length = len(dataset) * dataset.pipeline.num_iterations
        self._dataset = dataset

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        rounds = _Rounds(self._dataset, launch)
        return itertools.repeat(rounds.next_batch if launch.updates else rounds.stand_in())

    def check(self, launch: Launch) -> None:
        _Rounds(self._dataset, launch).check()

    def check_learned(self, position: Position) -> None:
        _signal_at(position).check()


class _Rounds:
    """The rounds of one launch."""

    def __init__(self, dataset: Dataset[Rollouts], launch: Launch) -> None:
        pipeline = self._pipeline = dataset.pipeline
        self._dataset, self._rewards = dataset, pipeline._weighted_rewards
        self._model, self._position, self._total_steps = launch.model, launch.position, launch.total_steps
        self._loss = _policy_loss(self._model)
        as_decoder(self._model.module)
        self._sampler = self._model.sampler(pipeline.loaded_tokenizer, pipeline, pipeline.sampling_batch_size)
        # The log-probabilities that the step needs, apart from those that it computes itself.
        self._scored: list[str] = []
        if pipeline.num_iterations > 1:
            self._scored.append(_OLD)
        if self._loss.beta > 0 and not self._loss.has_kl_in_reward:
            self._scored.append(_REFERENCE)
        assert dataset.sizes is not None
        sizes = dataset.sizes[dataset.numbers]
        self._batcher = GroupBatcher(
            np.append(sizes, [1, pipeline.max_length]) if dataset.every_example() is None else sizes,
            groups=pipeline.batch_size,
            group_size=pipeline.num_generations,
            max_new_tokens=pipeline.max_new_tokens,
            row_tokens=pipeline.microbatch_tokens,
            shards=launch.model.shards,
            columns={"temperature": pipeline.temperature, "advantages": 0, **dict.fromkeys(self._scored, 0)},
        )
        rounds = dataset.trial_updates(lambda number: Prompt.of(dataset.examples[number]).ids)
        self._batcher.suit_to(rounds, launch.model.sharing, pipeline.spare_tokens)
        # With --allow_changes, a round that was saved for other settings is not used again.
        shape = pipeline.batch_size, pipeline.num_generations, pipeline.max_new_tokens, pipeline.temperature
        self._identity = files.digest(dataset.selection, shape, self._scored)

    def stand_in(self) -> Batch:
        """A batch of the real shapes, in which every completion is as long as it can be."""
        prompts = [prompt.ids for prompt in self._prompts(0)]
        ids = [0] * self._pipeline.max_new_tokens
        groups = np.repeat(range(len(prompts)), self._pipeline.num_generations)
        return self._batcher(prompts, [Rollout(group=group, ids=ids, columns={}) for group in groups])

    def check(self) -> None:
        dataset, pipeline, text = self._dataset, self._pipeline, "An answer."
        self._sampler.check([dataset.examples[number].tokens["input_ids"] for number in dataset.numbers])
        turns = []
        for row in self._prompts(0):
            turns += stand_in_turns(pipeline.loaded_tokenizer, row, pipeline.num_generations, text)
        with as_trial(f"{text!r} as each completion"):
            hosts.on_first(lambda: self._rewards.check(self._scorer(turns, step=0)))

    def next_batch(self, state: TrainState) -> Batch:
        """The next update on the round that is in use, or else the first on a new one."""
        position, iterations = self._position, self._pipeline.num_iterations
        consumed, signal = position.get(CONSUMED, 0), _signal_at(position)
        current: _Round
        if position.get("identity") == self._identity and position["updates"] < iterations:
            current, updates = position["round"], position["updates"] + 1
            lines: list[dict[str, object]] = []
            notes = []
        else:
            current, lines, cause = self._sample(state, consumed)
            consumed, updates = consumed + self._pipeline.batch_size, 1
            signal = signal.after_round(cause)
            notes = signal.notes()
        self._position = {CONSUMED: consumed, "signal": dataclasses.asdict(signal)}
        if updates < iterations:
            self._position |= {"identity": self._identity, "round": current, "updates": updates}
        skipped = current["skipped_tokens"], current["skipped_completions"]
        batch = self._batcher(current["prompts"], current["rollouts"], *skipped)
        return dataclasses.replace(
            batch, resume_at=self._position, metrics=current["metrics"], rollouts=lines, notes=notes
        )

    def _sample(self, state: TrainState, start: int) -> tuple[_Round, list[dict[str, object]], str | None]:
        """The round that starts at the run's `start`th prompt, its lines for `rollouts.jsonl`, and `why_idle`."""
        pipeline, prompts = self._pipeline, self._prompts(start)
        tokenizer, n = pipeline.loaded_tokenizer, pipeline.num_generations
        numbers = range(start, start + len(prompts))
        turns = sample_turns(
            tokenizer, self._sampler, state.all_params, prompts, n, seed=pipeline.seed, numbers=numbers
        )
        scorer = self._scorer(turns, int(state.step))
        rewards, metrics = self._rewards.score(scorer, self._model)
        new, advantages = self._round(self._model.at(state), [prompt.ids for prompt in prompts], turns, rewards)
        new["metrics"] |= metrics
        return new, self._lines(scorer, rewards, advantages), self._why_idle(turns, rewards)

    def _lines(self, scorer: Scorer, rewards: np.ndarray, advantages: Sequence[float]) -> list[dict[str, object]]:
        totals = self._rewards.totals(rewards)
        extra = {name: column for name, column in scorer.extra_columns.items() if len(column) == len(rewards)}
        lines = []
        for index, turn in enumerate(scorer.turns):
            line = {
                "prompt": self._sampler.text(turn.row.ids),
                "completion": turn.text,
                "reward": _as_json(totals[index]),
                "rewards": dict(zip(self._rewards.functions, map(_as_json, rewards[index]), strict=True)),
                "advantage": advantages[index],
                "truncated": turn.is_cut,
                "prompt_ids": turn.row.ids,
                "completion_ids": turn.ids,
            }
            if extra:
                line["extra"] = {name: _as_json(column[index]) for name, column in extra.items()}
            lines.append(line)
        return lines

    def _why_idle(self, turns: Sequence[Turn], rewards: np.ndarray) -> str | None:
        pipeline = self._pipeline
        groups = rewards.reshape(-1, pipeline.num_generations, rewards.shape[-1])
        # The KL divergence is left out, since it only holds the model where it started.
        advantages, _ = self._loss.advantages(groups, self._rewards.weights, np.zeros(groups.shape[:2]))
        ended = np.array([not turn.is_cut for turn in turns])
        counted = ended if pipeline.mask_truncated_completions else np.ones_like(ended)
        return why_idle(self._rewards.totals(rewards), advantages.ravel(), ended, counted)

    def _round(
        self, model: Runner, prompts: list[list[int]], turns: Sequence[Turn], rewards: np.ndarray
    ) -> tuple[_Round, list[float]]:
        """Computes every completion's advantage, and keeps the completions that the loss has a gradient for."""
        loss, group_size = self._loss, self._pipeline.num_generations
        lengths = [len(turn.ids) for turn in turns]
        metrics = length_metrics(lengths, ended=[not turn.is_cut for turn in turns])
        counted = {
            index: Rollout(group=index // group_size, ids=turn.ids, columns={})
            for index, turn in enumerate(turns)
            if not (turn.is_cut and self._pipeline.mask_truncated_completions)
        }
        tokens = sum(lengths[index] for index in counted)
        kl = np.zeros(len(turns))
        if loss.has_kl_in_reward:
            self._add_log_probs(model, prompts, list(counted.values()), [_OLD, _REFERENCE])
            for index, rollout in counted.items():
                kl[index] = np.subtract(rollout["columns"][_OLD], rollout["columns"].pop(_REFERENCE)).sum()
            metrics["kl"] = float(kl.sum() / max(1, tokens))
        shape = len(prompts), group_size
        values, loss_metrics = loss.advantages(rewards.reshape(*shape, -1), self._rewards.weights, kl.reshape(shape))
        advantages = values.ravel().tolist()
        for index, rollout in counted.items():
            rollout["columns"]["advantages"] = advantages[index]
        # A KL term or a second loss has a gradient even where the advantage is 0.
        keeps_all = _REFERENCE in self._scored or len(self._model.losses) > 1
        kept = [rollout for index, rollout in counted.items() if keeps_all or advantages[index]]
        if self._scored and not loss.has_kl_in_reward:
            self._add_log_probs(model, prompts, kept, self._scored)
        metrics |= loss_metrics
        metrics["completions/skipped_ratio"] = 1 - len(kept) / len(turns)
        new = _Round(
            prompts=prompts,
            rollouts=kept,
            skipped_tokens=tokens - sum(len(rollout["ids"]) for rollout in kept),
            skipped_completions=len(turns) - len(kept),
            metrics=metrics,
        )
        return new, advantages

    def _add_log_probs(
        self, model: Runner, prompts: list[list[int]], rollouts: Sequence[Rollout], names: Sequence[str]
    ) -> None:
        for microbatch in each_microbatch(self._batcher(prompts, rollouts).arrays):
            owners = microbatch["rollout_ids"] - 1
            for name in names:
                log_probs = model.apply(microbatch, _KEYS[name])
                for index in np.unique(owners[owners >= 0]):
                    rollouts[index]["columns"][name] = log_probs[owners == index].tolist()

    def _prompts(self, start: int) -> list[Prompt]:
        return [Prompt.of(self._dataset.examples[index]) for index in self._dataset.updates(start)[0]]

    def _scorer(self, turns: Sequence[Turn], step: int) -> Scorer:
        return Scorer(turns, TrainerState(step, self._total_steps), self._pipeline.reward_timeout, self._all_columns)

    @functools.cached_property
    def _all_columns(self) -> list[ColumnPath]:
        return columns_of(Prompt.of(self._dataset.examples[number]).columns for number in self._dataset.numbers)


def _as_json(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def _policy_loss(model: Runner) -> PolicyLoss:
    found = [loss for loss in model.losses.values() if isinstance(loss, PolicyLoss)]
    if len(found) != 1:
        raise ConfigError(f"Rollouts needs one GRPO or RLOO among train_losses, and there are {len(found)}.")
    return found[0]


@dataclasses.dataclass(frozen=True)
class Signal:
    """What the rounds so far gave. It is saved with the feed's position.

    Attributes:
        was_seen: Whether any round of the run had a gradient.
        idle_rounds: How many of the latest rounds in a row had none.
        cause: Why the last round had none.
    """

    was_seen: bool
    idle_rounds: int = 0
    cause: str | None = None

    def after_round(self, cause: str | None) -> "Signal":
        if cause is None:
            return Signal(was_seen=True)
        return Signal(self.was_seen, self.idle_rounds + 1, cause)

    def notes(self) -> list[str]:
        is_first = not self.was_seen and self.idle_rounds == _ROUNDS_BEFORE_FIRST_NOTE
        if self.cause and (is_first or self.idle_rounds % _ROUNDS_BETWEEN_NOTES == 0):
            return [f"the last {self.idle_rounds} rounds had no gradient. In the latest, {self.cause}"]
        return []

    def check(self) -> None:
        if self.cause and not self.was_seen:
            raise TrainingError(f"the model learned nothing, since no round had a gradient. In the last, {self.cause}")


def _signal_at(position: Position) -> Signal:
    # A stored position may say nothing of the rounds before it. Those are taken to have had a gradient.
    return Signal(**position["signal"]) if "signal" in position else Signal(was_seen=CONSUMED in position)


def why_idle(rewards: np.ndarray, advantages: np.ndarray, ended: np.ndarray, counted: np.ndarray) -> str | None:
    """Why a round has no gradient, or `None` if it has one. Each array has an entry for each completion."""
    if advantages[counted].any():
        return None
    if advantages.any():
        cause = "mask_truncated_completions left out every completion that had an advantage."
    elif np.isnan(rewards).all():
        cause = "every reward was None or NaN. Check that the rows have what the reward functions read."
    elif np.nanmin(rewards) == np.nanmax(rewards):
        cause = f"every reward was {np.nanmax(rewards):g}. rollouts.jsonl shows what the model wrote."
    else:
        cause = "all completions of a prompt had the same reward. Try a higher temperature or num_generations."
    if cut := np.count_nonzero(~ended):
        cause += f" {cut} of {len(ended)} completions were cut at train_ds.max_new_tokens."
    return cause
