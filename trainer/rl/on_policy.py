"""Demonstrations whose completions are replaced, in a share of the updates, by the model's own samples."""

import dataclasses
import fractions
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from trainer.core.marks import MayChange
from trainer.data.chat.rows import Row, has_answer, with_empty_answer
from trainer.data.dataset import CONSUMED, Dataset, IndexedFeed
from trainer.data.example import Example, Tally
from trainer.data.feed import Batch, Feed, Launch, PendingBatch
from trainer.data.layouts.batcher import Batcher
from trainer.data.readers import Record
from trainer.data.tasks.sft import SFT
from trainer.errors import ConfigError, check_at_least_one
from trainer.models.decoder.model import as_language_model
from trainer.rl.scoring import length_metrics
from trainer.sampling.sampler import Sampler, Workload
from trainer.sampling.scheduler import Job
from trainer.sampling.settings import SamplingSettings
from trainer.tokens.layout import sequence_layout
from trainer.tokens.scores import IGNORE_INDEX
from trainer.train.state import TrainState

__all__ = ["OnPolicy"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicy(SamplingSettings, SFT):
    """Reads data as `SFT` does, and makes a share of the updates from the model's own answers to the same prompts.

    Train on it with `trainer.losses.Distillation`. A sample replaces the last answer of its example, and is then the
    example's only target. The column `is_sample` marks its tokens, and `CausalLM` leaves those out. Evaluation always
    uses the data's completions.

    Attributes:
        sampled_share: The share of updates that train on samples, from 0 to 1. Those updates are evenly spaced. At 1,
            rows need no completion.
        max_new_tokens: A sample is cut after so many tokens, or where it and its prompt reach `max_length`.
        temperature: Divides the logits for sampling. The loss has a temperature of its own.
        sampling_batch_size: The most samples in progress at once. It changes only speed and memory.

    Example:
        >>> pipeline = trainer.rl.OnPolicy(source=[{"prompt": "2 + 2 ="}], batch_size=1, sampled_share=1.0)
        >>> len(pipeline.dataset)
        1
    """

    sampled_share: float = 1.0
    temperature: float = 1.0
    sampling_batch_size: MayChange[int | None] = None

    def __post_init__(self) -> None:
        SFT.__post_init__(self)
        SamplingSettings.__post_init__(self)
        if not 0 <= self.sampled_share <= 1:
            raise ConfigError(f"sampled_share must be from 0 to 1, not {self.sampled_share}.")
        check_at_least_one(self, "sampling_batch_size")
        for name in ("num_workers", "model_columns"):
            if self.sampled_share and getattr(self, name):
                raise ConfigError(f"{name} needs sampled_share=0, since samples are made just before their update.")

    @property
    def keeps_prompts(self) -> bool:
        return self.sampled_share > 0

    def read_row(self, record: Record, tally: Tally) -> Row:
        if self.sampled_share == 1 and not has_answer(record):
            tally.note("A row with no completion gets an empty one, so a loss can evaluate only the answer's start.")
            record = with_empty_answer(record)
        return super().read_row(record, tally)

    def feed(self, train: Dataset) -> Feed:
        return _OnPolicyFeed(train) if self.sampled_share else super().feed(train)

    def _encoder_key(self) -> object:
        return super()._encoder_key(), self.keeps_prompts, self.sampled_share == 1


class _OnPolicyFeed(IndexedFeed):
    """Has the order and the position of an `IndexedFeed`. Samples depend only on those, the seed and the weights."""

    _dataset: Dataset[OnPolicy]

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        dataset, size = self._dataset, self.batch_size
        batcher, sampler = self._batcher(launch), self._sampler(launch)
        first = launch.position.get(CONSUMED, 0)
        updates = dataset.updates(first)
        for count, start in enumerate(itertools.count(first, size)):
            examples = [self._example(index) for index in updates[count]]
            if launch.updates and self._is_sampled(start // size):
                yield functools.partial(self._sample, sampler, batcher, examples, start)
            else:
                lengths = [example.size - len(_prompt(example)) for example in examples]
                metrics = length_metrics(lengths, [True] * size) | {"completions/sampled_ratio": 0.0}
                yield dataclasses.replace(batcher(examples), resume_at={CONSUMED: start + size}, metrics=metrics)

    def check(self, launch: Launch) -> None:
        prompts = (_prompt(self._dataset.examples[number]) for number in self._dataset.numbers)
        self._sampler(launch).check(list(map(self._dataset.pipeline.chat_encoder.to_check, prompts)))

    def workload(self, launch: Launch) -> Workload:
        assert self._dataset.sizes is not None
        longest = int(self._dataset.sizes[self._dataset.numbers].max())
        images, jobs = self._dataset.pipeline.images, Job.groups(range(self.batch_size), 1)
        return Workload(
            self._sampler(launch), longest, jobs, largest_image_part=images.processor.largest_part if images else 0
        )

    def _to_continue(self, example: Example) -> Sequence[int]:
        return self._dataset.pipeline.chat_encoder.with_images(_prompt(example), example.info.get("images", ()))

    def _is_sampled(self, update: int) -> bool:
        share = fractions.Fraction(self._dataset.pipeline.sampled_share).limit_denominator()
        return math.floor((update + 1) * share) > math.floor(update * share)

    def _sample(
        self, sampler: Sampler, batcher: Batcher, examples: Sequence[Example], start: int, state: TrainState
    ) -> Batch:
        """The batch of samples for the examples, the first of which is the run's `start`th."""
        pipeline = self._dataset.pipeline
        prompts = [_prompt(example) for example in examples]
        numbers = range(start, start + len(prompts))
        completions = sampler(
            state.all_params, list(map(self._to_continue, examples)), seed=pipeline.seed, numbers=numbers
        )
        sampled, lines, lengths, ended = [], [], [], []
        for example, prompt, completion in zip(examples, prompts, completions, strict=True):
            # The id of a padding row has no text, and a teacher with a smaller table has no vector for it.
            written = [token for token in completion.ids if token < pipeline.loaded_tokenizer.vocab_size]
            ids = written[: pipeline.max_length - len(prompt)]
            is_sample = [False] * len(prompt) + [True] * len(ids)
            tokens = sequence_layout(prompt + ids, is_sample) | {"is_sample": np.array(is_sample)}
            sampled.append(dataclasses.replace(example, tokens=tokens))
            lengths.append(len(ids))
            ended.append(completion.ended and ids == written)
            texts = {"prompt": sampler.text(prompt), "completion": sampler.text(ids)}
            lines.append({**texts, "truncated": not ended[-1], "prompt_ids": prompt, "completion_ids": ids})
        metrics = length_metrics(lengths, ended) | {"completions/sampled_ratio": 1.0}
        resume_at = {CONSUMED: start + len(examples)}
        return dataclasses.replace(batcher(sampled), resume_at=resume_at, metrics=metrics, rollouts=lines)

    def _example(self, index: int) -> Example:
        example = self._dataset.examples[index]
        example = dataclasses.replace(example, tokens={**example.tokens, "is_sample": np.zeros(example.size, bool)})
        return example.with_values(example_ids=np.int32(index % len(self._dataset.examples)))

    def _batcher(self, launch: Launch) -> Batcher:
        """Its rows suit the data's examples, and also hold the shortest and the longest that sampling can make."""
        dataset, pipeline = self._dataset, self._dataset.pipeline
        assert dataset.sizes is not None
        sizes = dataset.sizes[dataset.numbers]
        sizes = np.append(sizes, [2, min(pipeline.max_length, sizes.max() + pipeline.max_new_tokens)])
        every = dataset.every_example()
        # A sample may be shorter than the example's own answer, so that more images fit into a row.
        least = every and (
            dataclasses.replace(each, tokens=sequence_layout(_prompt(each)[: each.size])) for each in every
        )
        batcher = pipeline.batcher(self._example(dataset.numbers[0]), sizes, launch.model.shards, least)
        return batcher.suited_to(dataset.trial_updates(self._example), launch.model.sharing, pipeline.spare_tokens)

    def _sampler(self, launch: Launch) -> Sampler:
        as_language_model(launch.model.module)
        pipeline = self._dataset.pipeline
        return launch.model.sampler(pipeline.loaded_tokenizer, pipeline, pipeline.sampling_batch_size)


def _prompt(example: Example) -> list[int]:
    """The prompt that the example keeps, or else the tokens before its last stretch of targets."""
    if "prompt_ids" in example.info:
        return list(example.info["prompt_ids"])
    is_target = example.tokens["labels"] != IGNORE_INDEX
    start = np.flatnonzero(is_target[1:] & ~is_target[:-1])[-1] + 1
    return example.tokens["input_ids"][:start].tolist()
