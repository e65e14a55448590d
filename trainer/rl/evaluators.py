"""Judges a language model by what it writes: with metrics of the user's, or by the rewards that it is trained on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from trainer.core.from_root import from_root, is_given
from trainer.core.marks import MayChange
from trainer.data.dataset import Dataset, Indexable
from trainer.data.example import Tally
from trainer.data.pipeline import HeldOut, Pipeline
from trainer.data.readers import FileFormat
from trainer.data.runner import Runner
from trainer.data.tasks.chat_pipeline import ChatPipeline, reads_chats
from trainer.data.tasks.prompts import Prompt, Prompts, prompts_in, prompts_like
from trainer.data.tasks.seq2seq import Seq2SeqPrompts
from trainer.data.token_pipeline import TokenPipeline, tokenizer_of
from trainer.data.transforms import Transforms
from trainer.errors import ConfigError, DataError, blaming, check_at_least_one
from trainer.rl.episodes import Episode, last_text, thumbnails
from trainer.rl.rollouts import Rollouts, agent_of
from trainer.rl.scoring import RewardFunction, Scorer, TrainerState, as_trial, is_number
from trainer.sampling.settings import SamplingSettings
from trainer.summaries.base import TextValue
from trainer.system import console, hosts
from trainer.tokens.spec import is_seq2seq
from trainer.train.evaluator import BaseEvaluator, Evaluation
from trainer.train.runner import StepRunner
from trainer.train.state import TrainState
from trainer.train.step import TrainStep

__all__ = ["GenerationEvaluator", "RewardEvaluator"]

_MEAN_LENGTH, _CLIPPED_RATIO = "completions/mean_length", "completions/clipped_ratio"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationEvaluator(SamplingSettings, BaseEvaluator):
    """Samples an answer to each prompt from the current weights, and scores the answers with Python functions.

    The prompts are those of `path` or `source`, or else those of the run's evaluation data. They may be in any layout
    that `SFT` reads, with or without answers. Each metric is logged as `metrics/NAME`, so an evaluator named `judge`
    can serve as `best_metric="judge/metrics/NAME"`. If `train_ds` has tools or an environment, it plays whole episodes.

    Attributes:
        metrics: Functions by name, with the signature of TRL's reward functions. Each gets the keywords that it names
            among `prompts`, `completions`, `completion_ids`, `references` and the data's other columns. It returns a
            number or `None` for each completion, one number for the whole set, or a dictionary of either. Each is
            also called once before training, with the references in place of completions.
        path: Files of prompts. As in `predict`, they get the training data's transforms, but no filter or random one.
        source: In place of `path`, a list of dictionaries, or any object with `__len__` and `__getitem__`.
        columns: For `path` or `source`, the data's name for each column. By default, as in the training data.
        format: For `path`, how to read the files. By default, as the training data.
        use_chat_template: For `path` or `source`, whether a plain string is a user's message. By default it is one if
            the training data goes through the chat template.
        num_generations: The number of answers to each prompt.
        seed: The seed of the random draws, which are the same at every step. By default it is the run's.
        batch_size: The most answers in progress at once. It changes only speed and memory.
        num_logged: The number of prompts whose first answer is logged as text.
        timeout: The seconds that one metric may take. By default there is no limit.
        train_ds: The pipeline whose tokenizer and chat template are used. By default it is the trainer's.

    Example:
        >>> def exact_match(completions, references):
        ...     return [answer == reference for answer, reference in zip(completions, references)]
        >>> judge = trainer.GenerationEvaluator(metrics={"exact": exact_match}, every=100, max_new_tokens=16)
        >>> checkpointer = trainer.checkpoints.Checkpointer(best_metric="judge/metrics/exact", best_mode="max")
    """

    metrics: Mapping[str, RewardFunction] = dataclasses.field(default_factory=dict)
    path: str | Sequence[str] | None = None
    source: Indexable | None = None
    columns: Mapping[str, str] | None = None
    format: FileFormat | None = None
    use_chat_template: bool | None = None
    num_generations: int = 1
    seed: int = from_root("seed", 0)
    batch_size: MayChange[int | None] = None
    num_logged: int = 4
    timeout: MayChange[float | None] = None
    train_ds: TokenPipeline = from_root("train_ds")

    def __post_init__(self) -> None:
        BaseEvaluator.__post_init__(self)
        SamplingSettings.__post_init__(self)
        check_at_least_one(self, "num_generations")
        if not isinstance(self.metrics, Mapping):
            raise ConfigError("metrics must be a dictionary of functions by name.")
        if self.num_generations > 1 and self.temperature == 0:
            raise ConfigError("at temperature=0 all of a prompt's answers are the same, so num_generations must be 1.")
        if self.num_logged < 0:
            raise ConfigError(f"num_logged must be 0 or more, not {self.num_logged}.")
        given = [name for name in ("ds", "path", "source") if is_given(self, name) and getattr(self, name) is not None]
        if len(given) > 1:
            raise ConfigError(f"{given[0]} and {given[1]} both name the prompts. Give only one of them.")

    def data(self) -> Pipeline | HeldOut | None:
        given = {name: getattr(self, name) for name in ("columns", "format", "use_chat_template")}
        given = {name: value for name, value in given.items() if value is not None}
        if self.path is None and self.source is None:
            if given:
                raise ConfigError(f"{next(iter(given))} applies only to the evaluator's own path or source.")
            return self.ds
        tokenizer_of(self.train_ds)
        if "use_chat_template" not in given:
            given["use_chat_template"] = reads_chats(self.train_ds)
        maps = [step.given for step in Transforms.of(self.train_ds.transforms).steps if step.kind == "map"]
        kind = _prompts_class(self.train_ds)
        return prompts_like(self.train_ds, kind, transforms=maps, path=self.path, source=self.source, **given)

    def on_files(
        self, paths: Sequence[str], *, columns: Mapping[str, str] | None = None, format: FileFormat | None = None
    ) -> Self:
        columns = self.columns if columns is None else columns
        return dataclasses.replace(
            self, ds=None, path=paths, source=None, columns=columns, format=format or self.format
        )

    def start(self, name: str, trainstep: TrainStep, total_steps: Callable[[], int]) -> Evaluation:
        return _Generation(name, self, trainstep, total_steps)

    def _score(self, name: str, scorer: Scorer, model: Runner, *, trial: bool) -> dict[str, float]:
        """Calls the metrics. Only the first host does, so all hosts agree on the best step even if one is random."""

        def compute(key: str, function: RewardFunction) -> dict[str, float]:
            field = f"evals.{name}.metrics.{key}"
            values = _values(scorer, field, f"metrics/{key}", scorer.call(field, function))
            return values | {f"metrics/{logged}": mean for logged, mean in scorer.take_logged().items()}

        values: dict[str, float] = {}
        for key, function in self.metrics.items():
            values |= hosts.on_first(functools.partial(compute, key, function))
        return values


class _Generation:
    def __init__(
        self, name: str, evaluator: GenerationEvaluator, trainstep: TrainStep, total_steps: Callable[[], int]
    ) -> None:
        self._name, self._evaluator, self._total_steps = name, evaluator, total_steps
        self._rows: list[Prompt] = []
        self._model = StepRunner(trainstep)
        with blaming(f"evals.{name}"):
            self._agent = agent_of(evaluator.train_ds)
            self._sampler = self._model.sampler(self._agent.tokenizer, evaluator, evaluator.batch_size)

    def check(self, state_shapes: TrainState, dataset: Dataset) -> Collection[str]:
        evaluator, rows = self._evaluator, self._prompts(dataset)
        texts = [last_text(row.reference or "An answer.") for row in rows]
        with as_trial("stand-ins for the completions"):
            episodes = self._agent.stand_ins(self._sampler, rows, texts, evaluator.num_generations)
            values = evaluator._score(self._name, self._scorer(episodes, step=0), self._model, trial=True)
        return [*values, *self._agent.metrics(episodes), _MEAN_LENGTH, _CLIPPED_RATIO]

    def run(self, state: TrainState, dataset: Dataset, between_batches: Callable[[], None]) -> dict[str, Any]:
        evaluator, rows = self._evaluator, self._prompts(dataset)
        params, n = state.for_inference.all_params, evaluator.num_generations
        with console.Progress(f"Evaluating {self._name}, answer", n * len(rows)) as progress:

            def on_progress(done: int) -> None:
                between_batches()
                progress.update(done)

            episodes = self._agent.play(self._sampler, params, rows, n, seed=evaluator.seed, on_progress=on_progress)
        scorer = self._scorer(episodes, int(state.step))
        values: dict[str, Any] = evaluator._score(self._name, scorer, self._model, trial=False)
        values |= self._agent.metrics(episodes)
        values[_MEAN_LENGTH] = float(np.mean([episode.length for episode in episodes]))
        values[_CLIPPED_RATIO] = float(np.mean([episode.is_cut for episode in episodes]))
        if shown := range(0, len(episodes), n)[: evaluator.num_logged]:  # The first answer to each prompt.
            pictures = thumbnails([episodes[index].all_images for index in shown])
            values["summaries/answers"] = TextValue([_describe(scorer, index) for index in shown], pictures)
        return values

    def _scorer(self, episodes: Sequence[Episode], step: int) -> Scorer:
        state, has_images = TrainerState(step, self._total_steps()), bool(self._agent.encoder.images)
        return Scorer(episodes, state, self._evaluator.timeout, has_images=has_images)

    def _prompts(self, dataset: Dataset) -> list[Prompt]:
        """Reads and checks the prompts, the first time that it is called."""
        if not self._rows:
            with blaming(f"evals.{self._name}"):
                rows = self._read(dataset)
                self._sampler.check(list(map(self._agent.prompt, rows)))
            self._rows = rows
        return self._rows

    def _read(self, dataset: Dataset) -> list[Prompt]:
        if is_seq2seq(self._evaluator.train_ds) and is_seq2seq(dataset.pipeline) is False:
            raise ConfigError(
                f"a {type(dataset.pipeline).__name__} pipeline doesn't tokenize prompts as an encoder-decoder reads "
                "them. Give the evaluator a path or a source."
            )
        if isinstance(dataset.pipeline, Prompts):
            return [Prompt.of(dataset.examples[number]) for number in dataset.numbers]
        ds, tally = self._evaluator.ds, Tally()
        train_ds = self._evaluator.train_ds
        is_other_split = any(dataset.hub_splits) and dataset.pipeline.path != getattr(train_ds, "path", None)
        is_share = isinstance(ds, HeldOut) and ds.splits and not is_other_split
        pipeline = train_ds if is_share else dataset.pipeline
        if not isinstance(pipeline, ChatPipeline):
            raise ConfigError(
                f"the data of a {type(pipeline).__name__} pipeline has no prompts. Give a path or a source."
            )
        if not (rows := prompts_in(dataset, pipeline, tally)):
            raise DataError("\n  ".join(["no prompt is left to answer.", *tally.lines()]))
        dropped = [line for line in tally.lines() if "dropped" in line]  # The rest was shown with the data.
        console.say("\n  ".join([f"{self._name}: {len(rows):,} prompts to answer", *dropped]))
        return rows


def _prompts_class(train_ds: TokenPipeline) -> type[Prompts]:
    """The pipeline that tokenizes prompts as `train_ds` does."""
    if isinstance(train_ds, Rollouts) and train_ds._is_agent:
        return Rollouts
    return Seq2SeqPrompts if is_seq2seq(train_ds) else Prompts


def _values(scorer: Scorer, field: str, name: str, result: object) -> dict[str, float]:
    """The values to log for what a metric returned. Completions that it did not score are counted."""
    if isinstance(result, Mapping):
        parts = (_values(scorer, f"{field}[{key!r}]", f"{name}/{key}", part) for key, part in result.items())
        return {key: value for part in parts for key, value in part.items()}
    if is_number(result):
        return {name: float(result)}
    scores = scorer.each(field, result)
    scored = scores[~np.isnan(scores)]
    values = {name: float(scored.mean()) if len(scored) else math.nan}
    if unscored := len(scores) - len(scored):
        values[f"{name}/unscored"] = float(unscored)
    return values


def _describe(scorer: Scorer, index: int) -> str:
    row = scorer.rows[index]
    lines = [last_text(row.prompt), f"→ {scorer.episodes[index].text}"]
    if row.reference is not None:
        lines.append(f"reference: {last_text(row.reference)}")
    lines += [f"{name}: {values[index]}" for name, values in scorer.extra_columns.items() if index < len(values)]
    return "\n".join(lines)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardEvaluator(GenerationEvaluator):
    """A `GenerationEvaluator` that samples as training does, and logs the training rewards under the same names.

    Its `SamplingSettings`, such as `max_new_tokens` and `temperature`, are by default those of `train_ds`.

    Attributes:
        batch_size: The most answers in progress at once. By default it is `train_ds.sampling_batch_size`.
        timeout: The seconds that a function may take. By default it is `train_ds.reward_timeout`.

    Example:
        >>> evals = {"eval": trainer.rl.RewardEvaluator(every=20, at_start=True)}
        >>> checkpointer = trainer.checkpoints.Checkpointer(best_metric="eval/metrics/reward", best_mode="max")
    """

    max_new_tokens: int = from_root("train_ds.max_new_tokens", 512)
    stop: str | Sequence[str] = from_root("train_ds.stop", ())
    temperature: float = from_root("train_ds.temperature", 1.0)
    top_k: int | None = from_root("train_ds.top_k", None)
    top_p: float = from_root("train_ds.top_p", 1.0)
    min_p: float = from_root("train_ds.min_p", 0.0)
    batch_size: MayChange[int | None] = from_root("train_ds.sampling_batch_size", None)
    timeout: MayChange[float | None] = from_root("train_ds.reward_timeout", None)

    def _score(self, name: str, scorer: Scorer, model: Runner, *, trial: bool) -> dict[str, float]:
        if not isinstance(self.train_ds, Rollouts):
            raise ConfigError(f"evals.{name}: train_ds has no rewards. Use a GenerationEvaluator with metrics.")
        rewards = self.train_ds._weighted_rewards
        # The feed gives the rewards their trial, so here it only has to name the values.
        values = rewards.metrics(rewards.missing(scorer)) if trial else rewards.score(scorer, model)[1]
        of_rewards = {f"metrics/{key}": value for key, value in values.items()}
        return of_rewards | super()._score(name, scorer, model, trial=trial)
