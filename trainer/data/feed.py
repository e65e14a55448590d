"""Feeds: all that the training loop knows of its data."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from trainer.core.trees import Tree
from trainer.data.runner import Runner
from trainer.errors import DataError
from trainer.sampling.sampler import Workload

__all__ = ["Batch", "Feed", "Launch"]

Position = Mapping[str, Any]
"""Where a feed stands, as JSON data. It is saved with each checkpoint, and is empty at the start of a run."""


def as_saved(position: Any, name: str) -> Any:
    """Returns a copy of a position, as a checkpoint will give it back. `name` says what it is, for the error."""
    try:
        return json.loads(json.dumps(position))
    except TypeError as error:
        raise DataError(f"{name} can't be saved with a checkpoint: {error}.") from None


@dataclasses.dataclass(frozen=True)
class Batch:
    """The examples of one update.

    Attributes:
        arrays: What the step takes: a tree of arrays whose first axis is split over the devices, or `Microbatches`.
        tokens: For a batch of sequences, how many real tokens its examples have.
        positions: For a batch of sequences, how many positions the model computes, padding included.
        resume_at: The feed's position once this batch has been used, as a dictionary of JSON data.
        notes: What the feed has dropped or cut since the batch before. Each is shown to the user.
        metrics: Numbers to log under `metrics/`, averaged over the logging interval.
        rollouts: What the feed sampled for this batch, as JSON data. Each becomes a line of the run's `rollouts.jsonl`.
        computed_tokens: How many real tokens the model computes, if the examples share some. By default `tokens`.
        distinct_tokens: How many it would compute if it repeated none, where that is known.
    """

    arrays: Tree
    tokens: int = 0
    positions: int = 0
    resume_at: Position = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rollouts: Sequence[Mapping[str, Any]] = ()
    computed_tokens: int | None = None
    distinct_tokens: int | None = None


PendingBatch = Callable[[Any], Batch]
"""Makes a batch from the `TrainState` that it will update."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """What a feed is told when it is asked for batches.

    Attributes:
        position: The `resume_at` of the last batch that was trained on. It is empty at the start of a run.
        updates: How many batches will be trained on. It is 0 if the batches are wanted only for their shapes.
        model: Runs the model as it was before the first update, and `model.at(state)` as it is trained. Its `shards`
            is the number of devices that split a batch.
        total_steps: The number of updates in the whole run. It is 1 in a check before training.
        heed_a_stop: Raises if the run has been told to stop. While it makes a batch from the state, a feed may call
            this, on every host alike, so that the run saves without waiting for that batch.
    """

    position: Position
    updates: int
    model: Runner
    total_steps: int = 1
    heed_a_stop: Callable[[], None] = lambda: None


@runtime_checkable
class Feed(Protocol):
    """Makes the batches of a run. Every pipeline gives one, and a feed of your own can be `train_ds` itself.

    Every host makes the whole of each batch, and each new shape of batch costs a compilation.

    Attributes:
        batch_size: Examples in one update, over all devices.
        fingerprint: Text that changes whenever the data or its order does. A resumed run checks it.
        length: Examples in one epoch, or `None` if that is not known.
        examples: The examples by their `example_ids`, for the metrics and summaries that look them up.

    Example:
        >>> class Counting(trainer.data.Feed):
        ...     batch_size, fingerprint = 4, "counting"
        ...
        ...     def batches(self, launch):
        ...         for start in range(launch.position.get("next", 0), 10**9, 4):
        ...             yield trainer.data.Batch({"n": np.arange(start, start + 4)}, resume_at={"next": start + 4})
        >>> isinstance(Counting(), trainer.data.Feed)
        True
    """

    batch_size: int
    fingerprint: str
    length: int | None = None
    examples: Sequence[Any] = ()

    def batches(self, launch: Launch) -> Iterator[Batch | PendingBatch]:
        """Returns the batches from `launch.position` on. The iterator is advanced on a background thread.

        A batch that needs the model is given as a function from the `TrainState` to the batch. That is called just
        before its update, on the main thread of every host. If `launch.updates` is 0, give batches for their shapes.
        """

    def check(self, launch: Launch) -> None:
        """Raises whatever errors can be found with no weights loaded. It is called before training and by `--check`."""
        return

    def before_update(self, batch: Batch, state: Any, launch: Launch) -> Batch:
        """Returns the batch to train on, given the `TrainState` that it will update. By default that is `batch`.

        It is called on the main thread of every host, so it may run the model. The arrays of `batch` are already on
        the devices. The state is donated to the update, so copy what you want to keep.
        """
        return batch

    def check_learned(self, position: Position) -> None:
        """Raises a `TrainingError` if a run that ends at this position has learned nothing from its batches."""
        return


@runtime_checkable
class Sampling(Protocol):
    """A feed that samples. `--check` compiles its sampler."""

    def workload(self, launch: Launch) -> Workload: ...
