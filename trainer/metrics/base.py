"""The base class of metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trainer.core.keys import keys_of
from trainer.core.states import State
from trainer.core.subclassing import Subclassable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric(Subclassable):
    """The base class of metrics. Declare the inputs as `Key` fields and write `get_state`.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class SharePositive(trainer.metrics.Metric):
        ...     values: trainer.Key = "preds"
        ...     def get_state(self, values):
        ...         return trainer.metrics.Average.of(values > 0)
        >>> float(SharePositive().get_state(np.array([2.0, -1.0])).compute())
        0.5
    """

    def get_state(self, *args: Any, **inputs: Any) -> State:
        """Returns the state of one microbatch, given the value of every key under the name of its field."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state")

    def compute(self, state: Any, examples: Sequence[Any]) -> Any:
        """Returns a number, or a dictionary of numbers, to log. It runs on the host.

        Args:
            state: The merged state.
            examples: The data set's examples, for what arrays don't hold. `batch.example_ids` indexes them.
        """
        return state.compute()

    def keys(self) -> dict[str, str]:
        """Returns the path of each input, by argument name."""
        return keys_of(self)
