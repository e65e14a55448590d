"""Columns of the data that a frozen model computes, such as DPO's reference scores."""

import dataclasses
import io
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from etils import epath

from trainer.core.context import Context
from trainer.core.microbatches import each_microbatch
from trainer.core.trees import Tree
from trainer.data.dataset import Dataset, Numbers
from trainer.data.feed import Batch
from trainer.data.runner import Runner
from trainer.errors import ConfigError
from trainer.losses.preference.pairs import completion_log_probs
from trainer.system import console, files, hosts

__all__ = ["ModelColumn"]

_SECONDS_BETWEEN_SAVES = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelColumn:
    """Float32 numbers that a frozen model computes once for each example. Losses read them at `batch.NAME`.

    They are computed before training, only for the examples that the launch will reach and only if something reads
    their key, and are kept in the run's directory. For a stream, they are computed for each batch as it comes.

    Attributes:
        read: A JAX function `read(preds, microbatch)` of the frozen model's output. It returns `[B, *shape]`, or for
            packed tokens `[rows, slots, *shape]`.
        shape: The shape of one example's numbers.
        model: A `trainer.FrozenModel`, or what its field `model` takes. By default it is the trained model as it was
            before the first update.

    Example:
        >>> soft_labels = trainer.data.ModelColumn(read=lambda preds, batch: preds["logits"], shape=(10,))
        >>> data = {"x": np.zeros((8, 3))}
        >>> pipeline = trainer.data.InMemory(data=data, model_columns={"soft": soft_labels}, batch_size=4)
        >>> list(pipeline.model_columns)
        ['soft']
    """

    read: Callable[[Tree, Tree], jax.Array]
    shape: Sequence[int] = ()
    model: object = None

    @property
    def takes_trees(self) -> bool:
        """Whether `read` is right on rows that are trees. A subclass can say that it is."""
        return self.read is completion_log_probs

    def _identity(self, name: str) -> tuple[str, ...] | None:
        """What the saved values depend on, apart from the examples and the weights. None if only a trial can tell."""
        return None

    def _progress(self, name: str, count: int) -> str:
        return f"Computing {name} for {count:,} examples."

    def _compute(self, name: str, model: Runner, microbatch: Tree) -> np.ndarray:
        values = model.replaced_by(self.model).apply(microbatch, _Reading(self.read))
        expected = microbatch[name].shape
        if np.shape(values) != expected or not isinstance(values, np.ndarray):
            found = f"shape {values.shape}" if isinstance(values, np.ndarray) else f"a {type(values).__name__}"
            raise ConfigError(
                f"model_columns.{name}: read returned {found}, but with shape={tuple(self.shape)} it must return an "
                f"array of shape {expected}."
            )
        return values


@dataclasses.dataclass(frozen=True)
class _Reading:
    """A column's `read` as a function of the context. Equal ones are compiled once."""

    read: Callable[[Tree, Tree], jax.Array]

    def __call__(self, context: Context) -> jax.Array:
        return self.read(context.preds, context.batch)


Columns = Mapping[str, ModelColumn]


def wanted(columns: Columns, model: Runner) -> dict[str, ModelColumn]:
    """The columns whose key is read by a loss, a metric or a summary."""
    return {name: column for name, column in columns.items() if f"batch.{name}" in model.wanted_keys}


def filled(batch: Batch, columns: Columns, model: Runner, state: object) -> Batch:
    """Computes the columns of a batch in place. It waits for `state` only because the main thread runs models."""
    for microbatch in each_microbatch(batch.arrays):
        for name, column in columns.items():
            microbatch[name][...] = column._compute(name, model, microbatch)
    return batch


def with_columns(dataset: Dataset, columns: Columns, blocks: Sequence[Numbers], model: Runner) -> Dataset:
    """Adds the columns to a data set. Their values are NaN, except for the examples in `blocks`."""
    if not columns:
        return dataset
    count = len(dataset.examples)
    added = {name: np.full((count, *column.shape), np.nan, np.float32) for name, column in columns.items()}
    dataset = dataclasses.replace(dataset, columns={**dataset.columns, **added})
    if blocks:
        for name, column in columns.items():
            _fill_column(dataset, name, column, blocks, model)
    return dataset


def _fill_column(dataset: Dataset, name: str, column: ModelColumn, blocks: Sequence[Numbers], model: Runner) -> None:
    values = dataset.columns[name]
    collate, identity = dataset.collator(model.shards), column._identity(name)
    if identity is None:  # A user's `read` is known by what it gives for the first examples.
        first = each_microbatch(collate(np.resize(dataset.numbers, len(blocks[0]))).arrays)
        identity = name, files.digest([column._compute(name, model, microbatch).tobytes() for microbatch in first])
    key = files.digest(dataset.fingerprint, model.replaced_by(column.model).identity, *identity)
    saved = _SavedScores(model.folder and model.folder / key)
    known = saved.load_into(values)

    # Each block holds the examples that one update uses for the first time. It is packed as that update will be, so
    # the trained model starts from the very same numbers, and a value is the same whichever launch computed it.
    missing, unknown = [], int((~known[dataset.numbers]).sum())
    for index in range(len(blocks)):
        if not unknown:
            break
        if new := [number for number in dict.fromkeys(blocks[index]) if not known[number]]:
            known[new] = True
            unknown -= len(new)
            missing.append(new)
    if not missing:
        return
    console.say(column._progress(name, sum(map(len, missing))))
    for block in console.track(missing, "Batch", len(missing)):
        done = 0
        for microbatch in each_microbatch(collate(np.array(block)).arrays):
            computed = column._compute(name, model, microbatch)
            if dataset.sizes is None:  # Stacked examples keep their order, and packed ones don't.
                values[block[done : done + len(computed)]] = computed
                done += len(computed)
            else:
                real = microbatch["example_mask"]
                values[microbatch["example_ids"][real]] = computed[real]
        saved.add(block, values, now=block is missing[-1])


class _SavedScores:
    """A folder of files that each hold some whole blocks. The zip format gives them a checksum."""

    def __init__(self, folder: epath.Path | None) -> None:
        self._folder = folder
        self._unsaved: list[int] = []
        self._last_save = time.monotonic()

    def load_into(self, scores: np.ndarray) -> np.ndarray:
        known = np.zeros(len(scores), bool)
        if self._folder is None:
            return known
        for file in [self._folder / name for name in files.names_in(self._folder) if name.endswith(".npz")]:
            try:
                contents = files.read(file)
            except FileNotFoundError:  # Another process has just set it aside.
                continue
            try:
                with np.load(io.BytesIO(contents)) as part:
                    scores[part["numbers"]] = part["scores"]
                    known[part["numbers"]] = True
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
                if hosts.is_first():
                    moved = files.set_aside(file, "damaged")
                    console.say(f"A file of reference scores is damaged. It is now {moved} and will be computed again.")
        return known

    def add(self, block: list[int], scores: np.ndarray, *, now: bool) -> None:
        self._unsaved += block
        if self._folder and hosts.is_first() and (now or time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES):
            contents = io.BytesIO()
            np.savez(contents, numbers=self._unsaved, scores=scores[self._unsaved])
            files.write_atomically(
                self._folder / f"{files.digest(list(map(int, self._unsaved)))}.npz", contents.getvalue()
            )
            self._unsaved, self._last_save = [], time.monotonic()
