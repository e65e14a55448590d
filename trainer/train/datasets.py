"""A run's training and evaluation data, loaded together because one may be split off the other."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from trainer.data.dataset import Dataset
from trainer.data.feed import Feed
from trainer.data.held_out import HeldOut
from trainer.data.pipeline import Pipeline
from trainer.data.streams.feed import StreamFeed
from trainer.errors import ConfigError, blaming
from trainer.system import console

EvalData = Pipeline | HeldOut | None


@dataclasses.dataclass(frozen=True)
class Datasets:
    """The training feed, and the examples of each split. A feed that is not a pipeline's has no `"train"` split."""

    feed: Feed
    by_split: Mapping[str, Dataset]

    @classmethod
    def load(cls, train_ds: Pipeline | Feed, eval_ds: EvalData, evals: Mapping[str, EvalData]) -> Self:
        with blaming("train_ds"):
            train = train_ds.dataset if isinstance(train_ds, Pipeline) else None
            if train is None:
                _check_feed(train_ds)
        with blaming("eval_ds"):
            train, default = _load_eval(eval_ds, train) if train is None else _split(train, eval_ds)
        splits = {} if train is None else {"train": train}
        for name, ds in evals.items():
            with blaming(f"evals.{name}.ds"):
                left, dataset = (train, default) if ds is eval_ds else _load_eval(ds, train)
                if left is not train:
                    raise ConfigError("only eval_ds can be split off the training data. Give this one a path.")
            if dataset is not None:
                splits[name] = dataset
        return cls(train_ds if train is None else train.pipeline.feed(train), splits)  # type: ignore[arg-type]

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

    @property
    def former_hashes(self) -> dict[str, str]:
        """Today's hashes of the data, by those that earlier releases recorded for the same data where they differ."""
        hashes = {self.feed.former_fingerprint: self.fingerprint} if isinstance(self.feed, StreamFeed) else {}
        for split, dataset in self.by_split.items():
            if dataset.former_fingerprint and not dataset.is_partial:
                former = dataclasses.replace(dataset, fingerprint=dataset.former_fingerprint)
                if split == "train":
                    hashes[former.pipeline.feed(former).fingerprint] = self.fingerprint
                else:
                    hashes[former.selection] = dataset.selection
        return {old: new for old, new in hashes.items() if old != new}

    @property
    def record(self) -> dict[str, Any]:
        """What a run's `config.json` says about its data."""
        counts = {
            split: {"examples": len(dataset), "tokens": dataset.tokens, "notes": list(dataset.notes)}
            for split, dataset in self.by_split.items()
        }
        return {
            "data": self.fingerprint,
            "former_hashes": self.former_hashes,
            "evaluation_data": {name: dataset.selection for name, dataset in self.evals.items()},
            "datasets": counts,
        }

    def describe(self) -> None:
        for split, dataset in self.by_split.items():
            tokens = f", {dataset.tokens:,} tokens" if dataset.tokens else ""
            kind = "a stream, which starts with " if dataset.is_partial else ""
            console.say("\n  ".join([f"{split}: {kind}{len(dataset):,} examples{tokens}", *dataset.notes]))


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


def _split(loaded: Dataset, eval_ds: EvalData) -> tuple[Dataset, Dataset | None]:
    """The training examples, after the pipeline has learned from them, and the evaluation examples.

    The result is kept with `loaded`, because a config that refers to the run's length asks for it a second time.
    """
    kept = vars(loaded).get("_split")
    if kept is None or kept[0] is not eval_ds:
        train, evaluation = _load_eval(eval_ds, loaded)
        assert train is not None
        kept = vars(loaded)["_split"] = eval_ds, (train.pipeline.learn_from(train), evaluation)
    return kept[1]


def _load_eval(ds: EvalData, train: Dataset | None) -> tuple[Dataset | None, Dataset | None]:
    if ds is None:
        return train, None
    if isinstance(ds, Pipeline):
        return train, (ds._read_whole() if ds.dataset.is_partial else ds).dataset
    if not isinstance(ds, HeldOut):
        raise ConfigError(f"evaluation needs a pipeline or HeldOut, not a {type(ds).__name__}.")
    if train is None:
        raise ConfigError("HeldOut needs a pipeline as train_ds. Give the evaluation data a pipeline of its own.")
    return ds.take_from(train)
