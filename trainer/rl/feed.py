"""The feed of reinforcement learning. Before an update it samples a round, rewards it and computes the advantages."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

import jax
import numpy as np

from trainer.core.context import Context
from trainer.core.marks import MayChange
from trainer.core.microbatches import Microbatches, each_microbatch
from trainer.data.dataset import Dataset, IndexedFeed
from trainer.data.feed import Batch, CurrentModel, Feed, Launch, Position
from trainer.data.tasks.prompts import Prompt, Prompts
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.generation.turns import sampled_turn, stand_in_turn
from trainer.losses.policy import PolicyLoss
from trainer.metrics.rewards import ColumnPath, Scorer, TrainerState, Turn, columns_of
from trainer.models.decoder.model import as_decoder
from trainer.rl.groups import GroupBatcher, Rollout
from trainer.rl.idle import Signal, why_idle
from trainer.rl.scoring import Rewards, length_metrics
from trainer.sampling.sampler import Completion
from trainer.sampling.settings import SamplingSettings, settings_of
from trainer.system import files, hosts
from trainer.train.state import TrainState

_CONSUMED = "examples_consumed"
_OLD, _REFERENCE = "old_log_probs", "reference_token_log_probs"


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pending(Batch):
    """Stands in for a batch that can be made only once the weights are known."""

    make: Callable[[TrainState], Batch]


class RolloutFeed(Feed):
    """Takes the prompts in the order of an `IndexedFeed`. An epoch has `num_iterations` updates for each round."""

    def __init__(self, dataset: Dataset, settings: RoundSettings, rewards: Rewards) -> None:
        prompts = IndexedFeed(dataset)
        self.batch_size, self.fingerprint = prompts.batch_size, prompts.fingerprint
        self.length = len(dataset) * settings.num_iterations
        self._arguments = dataset, settings, rewards

    def batches(self, launch: Launch) -> Iterator[Batch]:
        rounds = _Rounds(*self._arguments, launch)
        nothing = Microbatches(stacks=(), sample={})
        return itertools.repeat(_Pending(nothing, make=rounds.next_batch) if launch.updates else rounds.stand_in())

    def check(self, launch: Launch) -> None:
        _Rounds(*self._arguments, launch).check()

    def before_update(self, batch: Batch, state: TrainState, launch: Launch) -> Batch:
        return batch.make(state) if isinstance(batch, _Pending) else batch

    def check_learned(self, position: Position) -> None:
        _signal_at(position).check()


class _Rounds:
    """The rounds of one launch."""

    def __init__(self, dataset: Dataset[Prompts], settings: RoundSettings, rewards: Rewards, launch: Launch) -> None:
        self._dataset, self._settings, self._rewards, self._model = dataset, settings, rewards, launch.current
        self._position, self._total_steps = launch.position, launch.total_steps
        self._loss, pipeline = _policy_loss(launch.current), dataset.pipeline
        self._sampler = as_decoder(self._model.module).sampler(
            pipeline.loaded_tokenizer,
            precision=self._model.precision,
            batch_size=settings.sampling_batch_size,
            **settings_of(settings),
        )
        # The log-probabilities that the step needs, apart from those that it computes itself.
        self._scored = [_OLD] * (settings.num_iterations > 1)
        self._scored += [_REFERENCE] * (self._loss.beta > 0 and not self._loss.has_kl_in_reward)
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
        prompts, settings = [prompt.ids for prompt in self._prompts(0)], self._settings
        ids, groups = [0] * settings.max_new_tokens, np.repeat(range(len(prompts)), settings.num_generations)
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
        position, iterations = dict(self._position), self._settings.num_iterations
        lines: list[dict[str, object]] = []
        signal, notes = _signal_at(position), []
        if position.get("identity") != self._identity or position["updates"] >= iterations:
            start = position.get(_CONSUMED, 0)
            new, lines, cause = self._sample(state, start)
            signal = signal.after_round(cause)
            notes = signal.notes()
            end = start + self._dataset.pipeline.batch_size
            position = {_CONSUMED: end, "identity": self._identity, "round": new, "updates": 0}
        position["updates"] += 1
        now: _Round = position["round"]
        kept = position if position["updates"] < iterations else {_CONSUMED: position[_CONSUMED]}
        self._position = kept | {"signal": dataclasses.asdict(signal)}
        batch = self._batcher(now["prompts"], now["rollouts"], now["skipped_tokens"], now["skipped_completions"])
        return dataclasses.replace(batch, resume_at=self._position, metrics=now["metrics"], rollouts=lines, notes=notes)

    def _sample(self, state: TrainState, start: int) -> tuple[_Round, list[dict[str, object]], str | None]:
        """The round that starts at the run's `start`th prompt, its lines for `rollouts.jsonl`, and `why_idle`."""
        prompts, size = self._prompts(start), self._settings.num_generations
        ids, numbers = [prompt.ids for prompt in prompts], [(start + i) % 2**32 for i in range(len(prompts))]
        completions = self._sampler(state.all_params, ids, n=size, seed=self._dataset.pipeline.seed, numbers=numbers)
        rows, tokenizer = self._repeated(prompts), self._dataset.pipeline.loaded_tokenizer
        turns = [sampled_turn(tokenizer, self._sampler, row, each) for row, each in zip(rows, completions, strict=True)]
        scorer = self._scorer(rows, turns, int(state.step))
        rewards, metrics = self._rewards.score(scorer)
        new, advantages = self._round(state, ids, completions, rewards)
        new["metrics"] |= metrics
        descriptions = self._rewards.describe(rewards, scorer)
        lines = [
            {
                "prompt": self._sampler.text(ids[index // size]),
                "completion": turns[index].text,
                **described,
                "advantage": advantages[index],
                "truncated": not completion.ended,
                "prompt_ids": ids[index // size],
                "completion_ids": completion.ids,
            }
            for index, (completion, described) in enumerate(zip(completions, descriptions, strict=True))
        ]
        ended = np.array([each.ended for each in completions])
        return new, lines, self._why_idle(rewards, ended)

    def _why_idle(self, rewards: np.ndarray, ended: np.ndarray) -> str | None:
        settings = self._settings
        groups = rewards.reshape(-1, settings.num_generations, rewards.shape[-1])
        # The KL divergence is left out, since it only holds the model where it started.
        advantages, _ = self._loss.advantages(groups, self._rewards.weights, np.zeros(groups.shape[:2]))
        counted = ended if settings.mask_truncated_completions else np.ones_like(ended)
        return why_idle(self._rewards.totals(rewards), advantages.ravel(), ended, counted)

    def _round(
        self, state: TrainState, prompts: list[list[int]], completions: Sequence[Completion], rewards: np.ndarray
    ) -> tuple[_Round, list[float]]:
        """Computes every completion's advantage, and keeps the completions that the loss has a gradient for."""
        loss, shape = self._loss, (len(prompts), self._settings.num_generations)
        lengths, ended = [len(each.ids) for each in completions], [each.ended for each in completions]
        metrics = length_metrics(lengths, ended)
        counted = {
            index: Rollout(group=index // shape[1], ids=each.ids, columns={})
            for index, each in enumerate(completions)
            if each.ended or not self._settings.mask_truncated_completions
        }
        tokens, kl = sum(lengths[index] for index in counted), np.zeros(len(completions))
        if loss.has_kl_in_reward:
            self._add_log_probs(state, prompts, list(counted.values()), [_OLD, _REFERENCE])
            for index, rollout in counted.items():
                kl[index] = np.subtract(rollout["columns"][_OLD], rollout["columns"].pop(_REFERENCE)).sum()
            metrics["kl"] = float(kl.sum() / max(1, tokens))
        values, own_metrics = loss.advantages(rewards.reshape(*shape, -1), self._rewards.weights, kl.reshape(shape))
        advantages = values.ravel().tolist()
        for index, rollout in counted.items():
            rollout["columns"]["advantages"] = advantages[index]
        # A KL term or a second loss has a gradient even where the advantage is 0.
        keeps_all = _REFERENCE in self._scored or len(self._model.losses) > 1
        kept = [rollout for index, rollout in counted.items() if keeps_all or advantages[index]]
        if self._scored and not loss.has_kl_in_reward:
            self._add_log_probs(state, prompts, kept, self._scored)
        return _Round(
            prompts=prompts,
            rollouts=kept,
            skipped_tokens=tokens - sum(len(rollout["ids"]) for rollout in kept),
            skipped_completions=len(completions) - len(kept),
            metrics={**metrics, **own_metrics, "completions/skipped_ratio": 1 - len(kept) / len(completions)},
        ), advantages

    def _add_log_probs(
        self, state: TrainState, prompts: list[list[int]], rollouts: Sequence[Rollout], names: Sequence[str]
    ) -> None:
        for microbatch in each_microbatch(self._batcher(prompts, rollouts).arrays):
            owners = microbatch["rollout_ids"] - 1
            for name in names:
                log_probs = self._model.apply(_READERS[name], state, microbatch)
                for index in np.unique(owners[owners >= 0]):
                    rollouts[index]["columns"][name] = log_probs[owners == index].tolist()

    def _prompts(self, start: int) -> list[Prompt]:
        return [Prompt.of(self._dataset.examples[index]) for index in self._dataset.updates(start)[0]]

    def _repeated(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts for _ in range(self._settings.num_generations)]

    def _scorer(self, rows: Sequence[Prompt], turns: Sequence[Turn], step: int) -> Scorer:
        state = TrainerState(step, self._total_steps)
        return Scorer(rows, turns, state, self._settings.reward_timeout, self._all_columns)

    @functools.cached_property
    def _all_columns(self) -> list[ColumnPath]:
        return columns_of(Prompt.of(self._dataset.examples[number]).columns for number in self._dataset.numbers)


_READERS: dict[str, Callable[[Context], jax.Array]] = {
    _OLD: lambda context: context.preds.scores.log_prob,
    _REFERENCE: lambda context: context.frozen_preds["reference"].scores.log_prob,
}


def _signal_at(position: Position) -> Signal:
    # A stored position may say nothing of the rounds before it. Those are taken to have had a gradient.
    return Signal(**position["signal"]) if "signal" in position else Signal(was_seen=_CONSUMED in position)


def _policy_loss(model: CurrentModel) -> PolicyLoss:
    found = [loss for loss in model.losses.values() if isinstance(loss, PolicyLoss)]
    if len(found) != 1:
        raise ConfigError(f"Rollouts needs one GRPO or RLOO among train_losses, and there are {len(found)}.")
    return found[0]
