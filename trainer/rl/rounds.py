"""The feed of `Rollouts`, which samples a round, rewards it and computes its advantages."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

import jax.numpy as jnp
import numpy as np

from trainer.core.microbatches import each_microbatch
from trainer.data.dataset import CONSUMED, Dataset, IndexedFeed
from trainer.data.feed import Batch, Feed, Launch, PendingBatch, Position
from trainer.data.images.packing import Encoded
from trainer.data.images.reading import as_text
from trainer.data.pipeline import TrainingData
from trainer.data.runner import Runner
from trainer.data.streams.feed import DataStream, StreamFeed
from trainer.data.tasks.prompts import Prompt
from trainer.errors import ConfigError, TrainingError
from trainer.losses.policy import PolicyLoss
from trainer.models.decoder.model import as_language_model
from trainer.models.vlm.model import VisionLanguageModel
from trainer.rl.episodes import Episode, distinct_prompts, thumbnails
from trainer.rl.groups import GroupBatcher, Rollout, stand_in
from trainer.rl.scoring import ColumnPath, Scorer, TrainerState, as_trial, columns_of, length_metrics
from trainer.sampling.sampler import Workload
from trainer.sampling.scheduler import Job
from trainer.system import files, hosts
from trainer.train.state import TrainState

if TYPE_CHECKING:
    from trainer.rl.rollouts import Rollouts

_OLD, _REFERENCE, _SAMPLING = "old_log_probs", "reference_token_log_probs", "sampling_log_probs"
_ENTROPY_MASK = "entropy_mask"
_KEYS = {
    _OLD: "preds.scores.log_prob",
    _REFERENCE: "frozen_preds.reference.scores.log_prob",
    _ENTROPY_MASK: "preds.scores.entropy",
}
_UNKNOWN_LOG_PROB = 1.0

_ROUNDS_BEFORE_FIRST_NOTE = 3
_ROUNDS_BETWEEN_NOTES = 25


class _Round(TypedDict):
    """All that the updates need of a round. A checkpoint keeps it until its last update has been made."""

    prompts: list[list[int]]
    rollouts: list[Rollout]
    skipped_tokens: int
    skipped_completions: int
    metrics: dict[str, float]


class RolloutFeed(Feed):
    """Takes the prompts as the feed of a table or of a stream would. A round makes `num_iterations` updates."""

    def __init__(self, dataset: "Dataset[Rollouts]", data: TrainingData) -> None:
        self._stream = StreamFeed(data) if isinstance(data, DataStream) else None
        prompts = self._stream or IndexedFeed(dataset)
        self.batch_size, self.fingerprint = prompts.batch_size, prompts.fingerprint
        self.length = prompts.length and prompts.length * dataset.pipeline.num_iterations
        self._dataset = dataset

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        rounds = _Rounds(self._dataset, self._stream, launch)
        return itertools.repeat(rounds.next_batch if launch.updates else rounds.stand_in())

    def check(self, launch: Launch) -> None:
        _Rounds(self._dataset, self._stream, launch).check()

    def workload(self, launch: Launch) -> Workload:
        return _Rounds(self._dataset, self._stream, launch).workload()

    def check_learned(self, position: Position) -> None:
        _signal_at(position).check()


class _Rounds:
    """The rounds of one launch."""

    def __init__(self, dataset: "Dataset[Rollouts]", stream: StreamFeed | None, launch: Launch) -> None:
        pipeline = self._pipeline = dataset.pipeline
        self._dataset, self._stream = dataset, stream
        self._rewards, self._agent = pipeline._weighted_rewards, pipeline._agent
        self._model, self._position, self._total_steps = launch.model, launch.position, launch.total_steps
        self._heed_a_stop = launch.heed_a_stop
        self._stream_position = launch.position.get("stream", {})
        self._loss = _policy_loss(self._model)
        as_language_model(self._model.module)
        self._sampler = self._model.sampler(pipeline.loaded_tokenizer, pipeline, pipeline.sampling_batch_size)
        # The log-probabilities that the step needs, apart from those that it computes itself.
        self._scored: list[str] = []
        if pipeline.num_iterations > 1:
            self._scored.append(_OLD)
        if self._loss.beta > 0 and not self._loss.has_kl_in_reward:
            self._scored.append(_REFERENCE)
        assert dataset.sizes is not None
        self._sizes = dataset.sizes[dataset.numbers]
        knows_prompts = not (stream or pipeline._factories or dataset.every_example() is None)
        if not knows_prompts:
            self._sizes = np.append(self._sizes, [1, pipeline.max_length])
        columns = {"temperature": pipeline.temperature, "advantages": 0, _SAMPLING: _UNKNOWN_LOG_PROB}
        columns |= dict.fromkeys(self._scored, 0)
        if self._loss.entropy_share < 1:
            columns[_ENTROPY_MASK] = 0
        self._batcher = GroupBatcher(
            self._sizes,
            groups=pipeline.batch_size,
            group_size=pipeline.num_generations,
            may_split=bool(pipeline._factories),
            max_new_tokens=pipeline.max_new_tokens,
            row_tokens=pipeline.microbatch_tokens,
            shards=launch.model.shards,
            columns=columns,
            images=pipeline.images,
        )
        # The step takes a frozen encoder's output from the sampler. A round that a checkpoint may hold can't keep it.
        module, self._encoded = self._model.module, None
        if isinstance(module, VisionLanguageModel) and module.freeze_vision and pipeline.num_iterations == 1:
            self._encoded = Encoded(features=module.encoded_features, dtype=jnp.dtype(self._sampler.precision))
        if pipeline.images:
            known = dataset.every_example() if knows_prompts and not pipeline._is_agent else None
            self._batcher.add_images(known, self._encoded)
        rounds = dataset.trial_updates(lambda number: Prompt.of(dataset.examples[number]))
        self._batcher.suit_to(rounds, launch.model.sharing, pipeline.spare_tokens)
        # With --allow_changes, a round that was saved for other settings is not used again.
        shape = pipeline.batch_size, pipeline.num_generations, pipeline.max_new_tokens, pipeline.temperature
        self._identity = files.digest(dataset.selection, shape, self._scored)

    def stand_in(self) -> Batch:
        """A batch of the real shapes, in which every completion is as long as it can be."""
        pipeline, prompts = self._pipeline, self._prompts(0)
        if self._encoded:
            self._encoded.by_digest.update({image["digest"]: np.zeros(1) for row in prompts for image in row.images})
        groups = np.repeat(range(len(prompts)), pipeline.num_generations)
        rollouts = [stand_in(prompts, group, pipeline.max_new_tokens) for group in groups]
        return self._batcher([prompt.ids for prompt in prompts], rollouts)

    def check(self) -> None:
        dataset, pipeline, text = self._dataset, self._pipeline, "An answer."
        ids = (dataset.examples[number].tokens["input_ids"] for number in dataset.numbers)
        self._sampler.check(list(map(pipeline.chat_encoder.to_check, ids)))
        self._agent.check_replies()
        rows = self._prompts(0)
        if len(pipeline._factories) > 1:  # Each of them is tried.
            rows = [Prompt.of(dataset.examples[number]) for number in dataset.numbers]
        with as_trial(f"{text!r} as each completion"):
            episodes = self._agent.stand_ins(self._sampler, rows, [text] * len(rows), pipeline.num_generations)
            hosts.on_first(lambda: self._rewards.check(self._scorer(episodes, step=0)))

    def workload(self) -> Workload:
        pipeline = self._pipeline
        jobs = Job.groups(range(pipeline.batch_size), pipeline.num_generations)
        largest_part = pipeline.images.processor.largest_part if pipeline.images else 0
        return Workload(self._sampler, int(self._sizes.max()), jobs, pipeline._is_agent, largest_part)

    def next_batch(self, state: TrainState) -> Batch:
        """The next update on the round that is in use, or else the first on a new one."""
        position, iterations = self._position, self._pipeline.num_iterations
        consumed, signal = position.get(CONSUMED, 0), _signal_at(position)
        current: _Round
        if position.get("identity") == self._identity and position["updates"] < iterations:
            current, updates = position["round"], position["updates"] + 1
            lines: list[dict[str, object]] = []
            notes: list[str] = []
        else:
            prompts, notes = self._next_prompts(consumed)
            current, lines, cause = self._sample(state, prompts, consumed)
            consumed, updates = consumed + self._pipeline.batch_size, 1
            signal = signal.after_round(cause)
            notes += signal.notes()
        self._position = {CONSUMED: consumed, "signal": dataclasses.asdict(signal)}
        if self._stream:
            self._position |= {"stream": self._stream_position}
        if updates < iterations:
            self._position |= {"identity": self._identity, "round": current, "updates": updates}
        rollouts = current["rollouts"]
        if self._loss.entropy_share < 1 and rollouts:
            rollouts = self._with_entropy_mask(self._model.at(state), current["prompts"], rollouts)
        batch = self._batcher(current["prompts"], rollouts, current["skipped_tokens"], current["skipped_completions"])
        return dataclasses.replace(
            batch, resume_at=self._position, metrics=current["metrics"], rollouts=lines, notes=notes
        )

    def _next_prompts(self, consumed: int) -> tuple[list[Prompt], list[str]]:
        """The next round's prompts, and what was dropped on the way to them."""
        if self._stream is None:
            return self._prompts(consumed), []
        read = next(self._streamed)
        self._stream_position = read.resume_at
        return [Prompt.of(example) for example in read.arrays], list(read.notes)

    @functools.cached_property
    def _streamed(self) -> Iterator[Batch]:
        assert self._stream is not None
        return self._stream.read(Batch, self._stream.resumed(self._stream_position), None)

    def _sample(
        self, state: TrainState, prompts: Sequence[Prompt], start: int
    ) -> tuple[_Round, list[dict[str, object]], str | None]:
        """The round whose first prompt is the run's `start`th, its lines for `rollouts.jsonl`, and `why_idle`."""
        pipeline, numbers = self._pipeline, range(start, start + len(prompts))
        if self._encoded:
            self._encoded.by_digest.clear()
        episodes = self._agent.play(
            self._sampler,
            state.all_params,
            prompts,
            pipeline.num_generations,
            seed=pipeline.seed,
            numbers=numbers,
            encodings=self._encoded.by_digest if self._encoded else None,
            on_progress=lambda done: self._heed_a_stop(),
        )
        scorer = self._scorer(episodes, int(state.step))
        rewards, metrics = self._rewards.score(scorer, self._model)
        new, advantages = self._round(self._model.at(state), episodes, rewards)
        new["metrics"] |= metrics | self._agent.metrics(episodes)
        return new, self._lines(scorer, rewards, advantages), self._why_idle(episodes, rewards)

    def _lines(self, scorer: Scorer, rewards: np.ndarray, advantages: Sequence[float]) -> list[dict[str, object]]:
        totals = self._rewards.totals(rewards)
        extra = {name: column for name, column in sorted(scorer.extra_columns.items()) if len(column) == len(rewards)}
        lines, pictures = [], thumbnails([episode.all_images for episode in scorer.episodes])
        for index, episode in enumerate(scorer.episodes):
            line = {
                "prompt": self._sampler.text(episode.row.ids),
                "completion": episode.text,
                "reward": _as_json(totals[index]),
                "rewards": dict(zip(self._rewards.functions, map(_as_json, rewards[index]), strict=True)),
                "advantage": advantages[index],
                "truncated": episode.is_cut,
                "ending": episode.ending.value,
                "messages": episode.messages,
                "prompt_ids": episode.row.ids,
                "completion_ids": episode.ids,
                "completion_mask": episode.mask,
            }
            if pictures[index]:
                line["images"] = pictures[index]
            if extra:
                line["extra"] = {name: _as_json(column[index]) for name, column in extra.items()}
            lines.append(line)
        return lines

    def _why_idle(self, episodes: Sequence[Episode], rewards: np.ndarray) -> str | None:
        pipeline = self._pipeline
        groups = rewards.reshape(-1, pipeline.num_generations, rewards.shape[-1])
        # The KL divergence is left out, since it only holds the model where it started.
        advantages, _ = self._loss.advantages(groups, self._rewards.weights, np.zeros(groups.shape[:2]))
        ended = np.array([not episode.is_cut for episode in episodes])
        counted = ended if pipeline.mask_truncated_completions else np.ones_like(ended)
        return why_idle(self._rewards.totals(rewards), advantages.ravel(), ended, counted)

    def _round(self, model: Runner, episodes: Sequence[Episode], rewards: np.ndarray) -> tuple[_Round, list[float]]:
        """Computes every completion's advantage, and keeps the completions that the loss has a gradient for."""
        loss, group_size = self._loss, self._pipeline.num_generations
        lengths = [episode.length for episode in episodes]
        metrics = length_metrics(lengths, ended=[not episode.is_cut for episode in episodes])
        rows, prompt_of = distinct_prompts(episodes, group_size)
        prompts = [row.ids for row in rows]
        if self._pipeline._factories:
            mixed = np.ptp(np.reshape(prompt_of, (-1, group_size)), axis=1) > 0
            metrics["episodes/mixed_group_ratio"] = float(mixed.mean())
        counted = {
            index: _rollout(episode, prompt_of[index])
            for index, episode in enumerate(episodes)
            if not (episode.is_cut and self._pipeline.mask_truncated_completions)
        }
        tokens = sum(lengths[index] for index in counted)
        kl = np.zeros(len(episodes))
        if loss.has_kl_in_reward:
            self._add_scores(model, prompts, list(counted.values()), [_OLD, _REFERENCE])
            for index, rollout in counted.items():
                kl[index] = np.subtract(rollout["columns"][_OLD], rollout["columns"].pop(_REFERENCE)).sum()
            metrics["kl"] = float(kl.sum() / max(1, tokens))
        shape = len(episodes) // group_size, group_size
        values, loss_metrics = loss.advantages(rewards.reshape(*shape, -1), self._rewards.weights, kl.reshape(shape))
        advantages = values.ravel().tolist()
        for index, rollout in counted.items():
            rollout["columns"]["advantages"] = advantages[index]
        keeps_all = loss.reads_all_tokens or len(self._model.losses) > 1
        kept_at = [index for index in counted if keeps_all or advantages[index]]
        kept = [counted[index] for index in kept_at]
        if self._scored and not loss.has_kl_in_reward:
            self._add_scores(model, prompts, kept, self._scored)
        metrics |= loss_metrics
        metrics["completions/skipped_ratio"] = 1 - len(kept) / len(episodes)
        new = _Round(
            prompts=prompts,
            rollouts=kept,
            skipped_tokens=tokens - sum(lengths[index] for index in kept_at),
            skipped_completions=len(episodes) - len(kept),
            metrics=metrics,
        )
        return new, advantages

    def _with_entropy_mask(self, model: Runner, prompts: list[list[int]], rollouts: Sequence[Rollout]) -> list[Rollout]:
        """The quantile is that of the whole update, so that it doesn't depend on the microbatches."""
        rollouts = copy.deepcopy(list(rollouts))
        self._add_scores(model, prompts, rollouts, [_ENTROPY_MASK])
        entropies = [np.array(rollout["columns"][_ENTROPY_MASK]) for rollout in rollouts]
        least = np.quantile(np.concatenate(entropies), 1 - self._loss.entropy_share)
        for rollout, values in zip(rollouts, entropies, strict=True):
            rollout["columns"][_ENTROPY_MASK] = (values >= least).tolist()
        return rollouts

    def _add_scores(
        self, model: Runner, prompts: list[list[int]], rollouts: Sequence[Rollout], names: Sequence[str]
    ) -> None:
        for microbatch in each_microbatch(self._batcher(prompts, rollouts).arrays):
            owners = microbatch["rollout_ids"] - 1
            for name in names:
                scores = model.apply(microbatch, _KEYS[name])
                for index in np.unique(owners[owners >= 0]):
                    rollouts[index]["columns"][name] = scores[owners == index].tolist()

    def _prompts(self, start: int) -> list[Prompt]:
        return [Prompt.of(self._dataset.examples[index]) for index in self._dataset.updates(start)[0]]

    def _scorer(self, episodes: Sequence[Episode], step: int) -> Scorer:
        pipeline, state = self._pipeline, TrainerState(step, self._total_steps)
        return Scorer(episodes, state, pipeline.reward_timeout, self._all_columns, has_images=bool(pipeline.images))

    @functools.cached_property
    def _all_columns(self) -> list[ColumnPath]:
        return columns_of(Prompt.of(self._dataset.examples[number]).columns for number in self._dataset.numbers)


def _rollout(episode: Episode, prompt: int) -> Rollout:
    """A reply at the episode's end is left out, since no target follows it."""
    end = len(episode.mask) - episode.mask[::-1].index(1)
    rollout = Rollout(group=prompt, ids=episode.ids[:end], columns={_SAMPLING: episode.log_probs})
    if episode.length < end:
        rollout["mask"] = episode.mask[:end]
    if images := episode.all_images:
        rollout["images"] = [{**image, "reference": as_text(image["reference"])} for image in images]
    return rollout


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
        cause += f" {cut} of {len(ended)} completions were cut at train_ds.max_new_tokens or max_turn_tokens."
    return cause
