"""The base class of metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trainer.core.keys import keys_of
from trainer.core.states import State

__all__ = ["Metric"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """Declare the inputs as `Key` fields and write `get_state`."""

    def get_state(self, *args: Any, **inputs: Any) -> State:
        """The state of one microbatch, given the value of every key."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state")

    def compute(self, state: Any, examples: Sequence[Any]) -> Any:
        """A number or a dictionary of numbers, computed on the host from the merged state.

        `examples` are those of the data set, for what arrays don't hold; `batch.example_ids` indexes them.
        """
        return state.compute()

    def keys(self) -> dict[str, str]:
        """The path of each input, by argument name."""
        return keys_of(self)
