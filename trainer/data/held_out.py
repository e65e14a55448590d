"""Evaluation data that follows the training pipeline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trainer.data.dataset import Dataset, fields_of
from trainer.data.pipeline import Pipeline, learned_from
from trainer.errors import ConfigError, check_at_least_one

__all__ = ["HeldOut"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Evaluation data that is prepared as the training data is, but without the random transforms.

    Attributes:
        path: Files to read. With neither this nor `source`, a seeded share of the training data is held out.
        source: An object with `__len__` and `__getitem__`, in place of `path`.
        batch_size: It changes speed only. By default it is the training batch size.
        share: How much of the training data to hold out.
        max_examples: The most examples to hold out.

    Example:
        >>> pipeline = trainer.data.InMemory(data={"x": np.arange(100)}, batch_size=4)
        >>> [len(part) for part in trainer.data.HeldOut(share=0.1).take_from(pipeline.dataset)]
        [90, 10]
    """

    path: str | Sequence[str] | None = None
    source: Any = None
    batch_size: int | None = None
    share: float = 0.05
    max_examples: int = 200

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise ConfigError(f"share must lie between 0 and 1, not {self.share}.")
        check_at_least_one(self, "batch_size", "max_examples")

    @property
    def splits(self) -> bool:
        """Whether the examples are taken out of the training data."""
        return self.path is None and self.source is None

    def take_from(self, train: Dataset[Pipeline]) -> tuple[Dataset, Dataset]:
        """Returns the examples that are left to train on, once their pipeline has learned, and those to evaluate."""
        if not self.splits:
            train = learned_from(train)
            return train, self.read_like(train.pipeline)
        train, numbers = train.split(min(self.max_examples, max(1, round(self.share * len(train)))))
        train = learned_from(train)
        pipeline = self._for_evaluation(train.pipeline)
        by = pipeline.grouped_by
        note = f"held out from the training data, by {by}; set eval_ds.path to use a file, or eval_ds=None"
        held: Dataset = Dataset(**fields_of(train) | {"pipeline": pipeline, "parts": (numbers,), "notes": (note,)})
        # The pipeline must not load its source again: that may be a mixture, or a stream without end.
        vars(pipeline)["dataset"] = held
        return train, held

    def read_like(self, pipeline: Pipeline) -> Dataset:
        """Loads `path` or `source` as `pipeline` loads its own data."""
        if not hasattr(pipeline, "source"):
            raise ConfigError(f"{type(pipeline).__name__} takes no path or source: make eval_ds a pipeline of its own.")
        changes: dict[str, Any] = {"path": self.path, "source": self.source}
        return dataclasses.replace(self._for_evaluation(pipeline), **changes).dataset

    def _for_evaluation(self, pipeline: Pipeline) -> Pipeline:
        return dataclasses.replace(pipeline.for_evaluation(), batch_size=self.batch_size or pipeline.batch_size)
