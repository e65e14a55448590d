"""The feed of reinforcement learning. Before an update it samples a round, rewards it and computes the advantages."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from trainer.core.marks import MayChange
from trainer.core.microbatches import each_microbatch
from trainer.data.dataset import Dataset, IndexedFeed
from trainer.data.feed import Batch, Feed, Launch, PendingBatch, Position
from trainer.data.runner import Runner
from trainer.data.tasks.prompts import Prompt, Prompts
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.generation.scorer import ColumnPath, Scorer, TrainerState, Turn, columns_of
from trainer.generation.turns import sampled_turn, stand_in_turn
from trainer.losses.policy import PolicyLoss
from trainer.models.decoder.model import as_decoder
from trainer.rl.groups import GroupBatcher, Rollout
from trainer.rl.idle import Signal, why_idle
from trainer.rl.scoring import Rewards, length_metrics
from trainer.sampling.sampler import Completion
from trainer.sampling.settings import SamplingSettings
from trainer.system import files, hosts
from trainer.train.state import TrainState

_CONSUMED = "examples_consumed"
_OLD, _REFERENCE = "old_log_probs", "reference_token_log_probs"
_KEYS = {_OLD: "preds.scores.log_prob", _REFERENCE: "frozen_preds.reference.scores.log_prob"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundSettings(SamplingSettings):
    """How a round is sampled and used.

    Attributes:
        num_generations: The number of completions of each prompt, at least 2.
        temperature: Divides the logits, both for sampling and in the loss. The filters apply only to sampling.
        num_iterations: The number of updates that are made from each round.
        mask_truncated_completions: Whether completions that were cut are left out of the loss. Their rewards still
            count in their groups.
        sampling_batch_size: The most completions in progress at once. It changes only speed and memory.
        reward_timeout: The seconds that one reward function may take for a round, or `None` for no limit.
    """

    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    num_iterations: int = 1
    mask_truncated_completions: bool = False
    sampling_batch_size: MayChange[int | None] = None
    reward_timeout: MayChange[float | None] = 600.0

    def __post_init__(self) -> None:
        check_at_least_one(self, "num_iterations", "sampling_batch_size")
        if self.num_generations < 2:
            raise ConfigError(f"num_generations must be at least 2 to compare them, not {self.num_generations}.")
        for name in ("temperature", "reward_timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} must be above 0, not {value}.")
        SamplingSettings.__post_init__(self)


class _Round(TypedDict):
    """All that the updates need of a round. A checkpoint keeps it until its last update has been made."""

    prompts: list[list[int]]
    rollouts: list[Rollout]
    skipped_tokens: int
    skipped_completions: int
    metrics: dict[str, float]


_Line = dict[str, object]
"""What `rollouts.jsonl` says of one completion."""


class RolloutFeed(Feed):
    """Takes the prompts in the order of an `IndexedFeed`. An epoch has `num_iterations` updates for each round."""

    def __init__(self, dataset: Dataset, settings: RoundSettings, rewards: Rewards) -> None:
        prompts = IndexedFeed(dataset)
        self.batch_size, self.fingerprint = prompts.batch_size, prompts.fingerprint
        self.length = len(dataset) * settings.num_iterations
        self._rounds = functools.partial(_Rounds, dataset, settings, rewards)

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        rounds = self._rounds(launch)
        return itertools.repeat(rounds.next_batch if launch.updates else rounds.stand_in())

    def check(self, launch: Launch) -> None:
        self._rounds(launch).check()

    def check_learned(self, position: Position) -> None:
        _signal_at(position).check()


class _Rounds:
    """The rounds of one launch."""

    def __init__(self, dataset: Dataset[Prompts], settings: RoundSettings, rewards: Rewards, launch: Launch) -> None:
        self._dataset, self._settings, self._rewards = dataset, settings, rewards
        self._model, self._position, self._total_steps = launch.model, launch.position, launch.total_steps
        self._loss = _policy_loss(self._model)
        as_decoder(self._model.module)
        pipeline = dataset.pipeline
        self._sampler = self._model.sampler(pipeline.loaded_tokenizer, settings, settings.sampling_batch_size)
        # The log-probabilities that the step needs, apart from those that it computes itself.
        self._scored: list[str] = []
        if settings.num_iterations > 1:
            self._scored.append(_OLD)
        if self._loss.beta > 0 and not self._loss.has_kl_in_reward:
            self._scored.append(_REFERENCE)
        assert dataset.sizes is not None
        sizes = dataset.sizes[dataset.numbers]
        self._batcher = GroupBatcher(
            np.append(sizes, [1, pipeline.max_length]) if dataset.every_example() is None else sizes,
            groups=pipeline.batch_size,
            group_size=settings.num_generations,
            max_new_tokens=settings.max_new_tokens,
            row_tokens=pipeline.microbatch_tokens,
            shards=launch.model.shards,
            columns={"temperature": settings.temperature, "advantages": 0, **dict.fromkeys(self._scored, 0)},
        )
        # With --allow_changes, a round that was saved for other settings is not used again.
        shape = pipeline.batch_size, settings.num_generations, settings.max_new_tokens, settings.temperature
        self._identity = files.digest(dataset.selection, shape, self._scored)

    def stand_in(self) -> Batch:
        """A batch of the real shapes, in which every completion is as long as it can be."""
        prompts = [prompt.ids for prompt in self._prompts(0)]
        ids = [0] * self._settings.max_new_tokens
        groups = np.repeat(range(len(prompts)), self._settings.num_generations)
        return self._batcher(prompts, [Rollout(group=group, ids=ids, columns={}) for group in groups])

    def check(self) -> None:
        dataset = self._dataset
        self._sampler.check([dataset.examples[number].tokens["input_ids"] for number in dataset.numbers])
        prompts, text = self._prompts(0), "An answer."
        rows = self._repeated(prompts)
        scorer = self._scorer(rows, [stand_in_turn(dataset.pipeline.loaded_tokenizer, row, text) for row in rows], 0)
        try:
            hosts.on_first(lambda: self._rewards.check(scorer))
        except TrainingError as error:
            raise ConfigError(
                f"{error}\nThis was a trial before training, with {text!r} as each completion."
            ) from error

    def next_batch(self, state: TrainState) -> Batch:
        """The next update on the round that is in use, or else the first on a new one."""
        position, iterations = self._position, self._settings.num_iterations
        consumed, signal = position.get(_CONSUMED, 0), _signal_at(position)
        current: _Round
        if position.get("identity") == self._identity and position["updates"] < iterations:
            current, updates = position["round"], position["updates"] + 1
            lines: list[_Line] = []
            notes = []
        else:
            current, lines, cause = self._sample(state, consumed)
            consumed, updates = consumed + self._dataset.pipeline.batch_size, 1
            signal = signal.after_round(cause)
            notes = signal.notes()
        self._position = {_CONSUMED: consumed, "signal": dataclasses.asdict(signal)}
        if updates < iterations:
            self._position |= {"identity": self._identity, "round": current, "updates": updates}
        skipped = current["skipped_tokens"], current["skipped_completions"]
        batch = self._batcher(current["prompts"], current["rollouts"], *skipped)
        return dataclasses.replace(
            batch, resume_at=self._position, metrics=current["metrics"], rollouts=lines, notes=notes
        )

    def _sample(self, state: TrainState, start: int) -> tuple[_Round, list[_Line], str | None]:
        """The round that starts at the run's `start`th prompt, its lines for `rollouts.jsonl`, and `why_idle`."""
        pipeline, prompts = self._dataset.pipeline, self._prompts(start)
        ids = [prompt.ids for prompt in prompts]
        numbers = [(start + offset) % 2**32 for offset in range(len(prompts))]
        completions = self._sampler(
            state.all_params, ids, n=self._settings.num_generations, seed=pipeline.seed, numbers=numbers
        )
        rows = self._repeated(prompts)
        turns = [
            sampled_turn(pipeline.loaded_tokenizer, self._sampler, row, completion)
            for row, completion in zip(rows, completions, strict=True)
        ]
        scorer = self._scorer(rows, turns, int(state.step))
        rewards, metrics = self._rewards.score(scorer)
        new, advantages = self._round(self._model.at(state), ids, completions, rewards)
        new["metrics"] |= metrics
        ended = np.array([completion.ended for completion in completions])
        return new, self._lines(scorer, rewards, advantages), self._why_idle(rewards, ended)

    def _lines(self, scorer: Scorer, rewards: np.ndarray, advantages: Sequence[float]) -> list[_Line]:
        described = self._rewards.describe(rewards, scorer)
        return [
            {
                "prompt": self._sampler.text(row.ids),
                "completion": turn.text,
                **description,
                "advantage": advantage,
                "truncated": turn.is_cut,
                "prompt_ids": row.ids,
                "completion_ids": turn.ids,
            }
            for row, turn, description, advantage in zip(scorer.rows, scorer.turns, described, advantages, strict=True)
        ]

    def _why_idle(self, rewards: np.ndarray, ended: np.ndarray) -> str | None:
        settings = self._settings
        groups = rewards.reshape(-1, settings.num_generations, rewards.shape[-1])
        # The KL divergence is left out, since it only holds the model where it started.
        advantages, _ = self._loss.advantages(groups, self._rewards.weights, np.zeros(groups.shape[:2]))
        counted = ended if settings.mask_truncated_completions else np.ones_like(ended)
        return why_idle(self._rewards.totals(rewards), advantages.ravel(), ended, counted)

    def _round(
        self, model: Runner, prompts: list[list[int]], completions: Sequence[Completion], rewards: np.ndarray
    ) -> tuple[_Round, list[float]]:
        """Computes every completion's advantage, and keeps the completions that the loss has a gradient for."""
        loss, group_size = self._loss, self._settings.num_generations
        lengths = [len(completion.ids) for completion in completions]
        metrics = length_metrics(lengths, [completion.ended for completion in completions])
        counted = {
            index: Rollout(group=index // group_size, ids=completion.ids, columns={})
            for index, completion in enumerate(completions)
            if completion.ended or not self._settings.mask_truncated_completions
        }
        tokens = sum(lengths[index] for index in counted)
        kl = np.zeros(len(completions))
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
        metrics["completions/skipped_ratio"] = 1 - len(kept) / len(completions)
        new = _Round(
            prompts=prompts,
            rollouts=kept,
            skipped_tokens=tokens - sum(len(rollout["ids"]) for rollout in kept),
            skipped_completions=len(completions) - len(kept),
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

    def _repeated(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts for _ in range(self._settings.num_generations)]

    def _scorer(self, rows: Sequence[Prompt], turns: Sequence[Turn], step: int) -> Scorer:
        state = TrainerState(step, self._total_steps)
        return Scorer(rows, turns, state, self._settings.reward_timeout, self._all_columns, self._model)

    @functools.cached_property
    def _all_columns(self) -> list[ColumnPath]:
        return columns_of(Prompt.of(self._dataset.examples[number]).columns for number in self._dataset.numbers)


def _signal_at(position: Position) -> Signal:
    # A stored position may say nothing of the rounds before it. Those are taken to have had a gradient.
    return Signal(**position["signal"]) if "signal" in position else Signal(was_seen=_CONSUMED in position)


def _policy_loss(model: Runner) -> PolicyLoss:
    found = [loss for loss in model.losses.values() if isinstance(loss, PolicyLoss)]
    if len(found) != 1:
        raise ConfigError(f"Rollouts needs one GRPO or RLOO among train_losses, and there are {len(found)}.")
    return found[0]
