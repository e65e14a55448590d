"""A run's training and evaluation data, loaded together because one may be split off the other."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from trainer.data.dataset import Dataset
from trainer.data.held_out import HeldOut
from trainer.data.pipeline import InitialModel, Pipeline
from trainer.errors import ConfigError, UserError
from trainer.system import console, files
from trainer.train.evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class Datasets:
    train: Dataset
    evals: Mapping[str, Dataset]

    @classmethod
    def load(cls, train_ds: Pipeline, eval_ds: Pipeline | HeldOut | None, evals: Mapping[str, Evaluator]) -> Self:
        with _blaming("train_ds"):
            train = train_ds.dataset
        with _blaming("eval_ds"):
            train, default = _load_eval(eval_ds, train)
        train = train.pipeline.learn_from(train)
        loaded = {}
        for name, evaluator in evals.items():
            with _blaming(f"evals.{name}.ds"):
                left, dataset = (train, default) if evaluator.ds is eval_ds else _load_eval(evaluator.ds, train)
                if left is not train:
                    raise ConfigError("only eval_ds can be split off the training data. Give this one a path.")
            if dataset is not None:
                loaded[name] = dataset
        return cls(train, loaded)

    @property
    def fingerprint(self) -> str:
        """A hash of what is trained on, in what order."""
        pipeline = self.train.pipeline
        order = (pipeline.batch_size, pipeline.shuffle and pipeline.seed + 1, tuple(map(float, pipeline.weights or ())))
        return files.digest(self.train.selection, order)

    @property
    def former_hashes(self) -> dict[str, str]:
        """Today's hashes of the data, by those that release 0.1.0 recorded for the same data where they differ."""
        former = {
            split: dataclasses.replace(dataset, fingerprint=dataset.former_fingerprint or dataset.fingerprint)
            for split, dataset in self.by_split.items()
        }
        hashes = {former[name].selection: dataset.selection for name, dataset in self.evals.items()}
        hashes[dataclasses.replace(self, train=former["train"]).fingerprint] = self.fingerprint
        return {old: new for old, new in hashes.items() if old != new}

    def prepared(self, model: InitialModel, *, examples: int, evaluators: Mapping[str, object]) -> Self:
        """With the columns that need the model, for the first `examples` drawn and for the named evaluators."""
        updates, offset = divmod(examples, self.train.pipeline.batch_size)  # The batch size may have been changed.
        train = self.train.pipeline.prepare(self.train, self.train.updates(offset)[:updates] if updates else [], model)
        evals = {
            name: dataset.pipeline.prepare(dataset, dataset.once() if name in evaluators else [], model)
            for name, dataset in self.evals.items()
        }
        return type(self)(train, evals)

    @property
    def by_split(self) -> dict[str, Dataset]:
        return {"train": self.train, **self.evals}

    @property
    def counts(self) -> dict[str, dict[str, Any]]:
        return {
            split: {"examples": len(dataset), "tokens": dataset.tokens, "notes": list(dataset.notes)}
            for split, dataset in self.by_split.items()
        }

    def describe(self) -> None:
        for split, dataset in self.by_split.items():
            tokens = f", {dataset.tokens:,} tokens" if dataset.tokens else ""
            console.say("\n  ".join([f"{split}: {len(dataset):,} examples{tokens}", *dataset.notes]))


def _load_eval(ds: Pipeline | HeldOut | None, train: Dataset) -> tuple[Dataset, Dataset | None]:
    if isinstance(ds, HeldOut):
        return ds.take_from(train)
    return train, None if ds is None else ds.dataset


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{field}: {error}") from None
