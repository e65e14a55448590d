"""A run's training and evaluation data, loaded together because one may be split off the other."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from trainer.data.dataset import Dataset, TrainingData
from trainer.data.feed import Feed
from trainer.data.pipeline import HeldOut, Pipeline, learned_from
from trainer.errors import ConfigError, blaming
from trainer.runs import migrations
from trainer.system import console

EvalData = Pipeline | HeldOut | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Datasets:
    """A run's data.

    Attributes:
        feed: Makes the training batches.
        training: The table or stream that it reads. A feed that is not a pipeline's has none, and no `"train"` split.
        by_split: The examples that are loaded, under `"train"` and the name of each evaluator.
        eval_ds: The evaluation data of the evaluators that have none of their own.
        default_eval: Its examples.
    """

    feed: Feed
    training: TrainingData | None
    by_split: Mapping[str, Dataset]
    eval_ds: EvalData
    default_eval: Dataset | None

    @classmethod
    def load(cls, train_ds: Pipeline | Feed, eval_ds: EvalData) -> Self:
        """Loads all that decides the length of the run."""
        if not isinstance(train_ds, Pipeline):
            with blaming("train_ds"):
                _check_feed(train_ds)
            with blaming("eval_ds"):
                held = _load_eval(eval_ds, None)
            return cls(feed=train_ds, training=None, by_split={}, eval_ds=eval_ds, default_eval=held)
        with blaming("train_ds"):
            loaded = train_ds.dataset
        with blaming("eval_ds"):
            if isinstance(eval_ds, HeldOut):
                train, held = eval_ds.take_from(loaded)
            else:
                train, held = learned_from(loaded), _load_eval(eval_ds, loaded)
        feed, training = train.pipeline.feed(train), train.pipeline.training_data(train)
        return cls(feed=feed, training=training, by_split={"train": train}, eval_ds=eval_ds, default_eval=held)

    def with_evaluators(self, evals: Mapping[str, EvalData]) -> Self:
        """Adds the examples of each evaluator, by its name."""
        splits = dict(self.by_split)
        for name, ds in evals.items():
            with blaming(f"evals.{name}.ds"):
                dataset = self.default_eval if ds is self.eval_ds else _load_eval(ds, self.by_split.get("train"))
            if dataset is not None:
                splits[name] = dataset
        return dataclasses.replace(self, by_split=splits)

    @property
    def train(self) -> Dataset:
        if "train" not in self.by_split:
            raise ConfigError(f"this needs a pipeline as train_ds, and a {type(self.feed).__name__} is only a feed.")
        return self.by_split["train"]

    @property
    def evals(self) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in self.by_split.items() if name != "train"}

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained on, in what order."""
        return self.feed.fingerprint

    def with_todays_hashes(self, record: dict[str, Any]) -> dict[str, Any]:
        """Finishes the upgrade of a record that an earlier release wrote for this data."""
        return migrations.with_todays_hashes(record, self.feed, self.by_split)

    @property
    def record(self) -> dict[str, Any]:
        """What a run's `config.json` says about its data."""
        counts = {
            split: {"examples": len(dataset), "tokens": dataset.tokens, "notes": list(dataset.notes)}
            for split, dataset in self.by_split.items()
        }
        return {
            "data": self.fingerprint,
            "evaluation_data": {name: dataset.selection for name, dataset in self.evals.items()},
            "datasets": counts,
            "hub_data": [
                {"for": split, "asked": str(each.asked), "read": str(each.name), "commit": each.name.revision}
                for split, dataset in self.by_split.items()
                for each in filter(None, dataset.hub_splits)
            ],
        }

    def describe(self, splits: Mapping[str, Dataset] | None = None) -> None:
        """Prints the size and the notes of some splits, by default all."""
        for split, dataset in (self.by_split if splits is None else splits).items():
            summary = self.training.summary if self.training and split == "train" else dataset.summary
            console.say("\n  ".join([f"{split}: {summary}", *dataset.notes]))


def _check_feed(feed: object) -> None:
    name = type(feed).__name__
    if not isinstance(feed, Feed):
        raise ConfigError(
            f"a {name} is neither a pipeline nor a trainer.data.Feed. Give records to trainer.data.InMemory or "
            "trainer.data.Stream as `data`."
        )
    for field, kind in (("batch_size", int), ("fingerprint", str)):
        if not isinstance(getattr(feed, field, None), kind):
            raise ConfigError(f"{name} needs an attribute `{field}` of type {kind.__name__}.")


def _load_eval(ds: EvalData, train: Dataset | None) -> Dataset | None:
    """Loads evaluation data that is not split off the training data."""
    if ds is None:
        return None
    if isinstance(ds, Pipeline):
        return ds.unseen_like(train.pipeline if train else None).as_table().dataset
    if not isinstance(ds, HeldOut):
        raise ConfigError(f"evaluation needs a pipeline or HeldOut, not a {type(ds).__name__}.")
    if train is None:
        raise ConfigError("HeldOut needs a pipeline as train_ds. Give the evaluation data a pipeline of its own.")
    if (ds := ds.beside(train)).splits:
        raise ConfigError("only eval_ds can be split off the training data. Give this one a path.")
    return ds.read_like(train.pipeline)
