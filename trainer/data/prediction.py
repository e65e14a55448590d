"""How a pipeline predicts for rows that have no labels. `inputs.py` reads the rows and runs a `Predictor` on them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from trainer.core.trees import Tree
from trainer.data.example import Tally
from trainer.data.readers import Record

__all__ = ["Predictor", "TrainedModel"]

Prediction = dict[str, Any]


class TrainedModel(Protocol):
    """The trained model, as a pipeline's `predictor` gets it. Its weights are loaded when they are first needed."""

    @property
    def name(self) -> str:
        """The name of the model's class, for messages."""

    @property
    def input_keys(self) -> Sequence[str]:
        """The keys that the model reads, such as `"batch.x"`. There are none if it takes the whole batch."""

    @property
    def wanted_keys(self) -> frozenset[str]:
        """Every key that the losses, metrics and summaries of training read."""

    @property
    def shards(self) -> int:
        """How many devices a microbatch is split over."""

    def apply(self, microbatch: Tree, key: str = "preds") -> Tree:
        """Runs the model in evaluation mode. It compiles once for each shape of microbatch.

        Args:
            microbatch: NumPy arrays, as the model took them in training.
            key: The output that is wanted, such as `"preds.logits"`.

        Returns:
            The value at `key`, as NumPy arrays.
        """

    def generator(self, tokenizer: Any, microbatch: Tree) -> "Generator | None":
        """Returns a function that continues prompts, or `None` if the model can't generate.

        Args:
            tokenizer: A text pipeline's `loaded_tokenizer`.
            microbatch: Any microbatch that the model takes. The shapes of the weights are found from it.
        """


class Generator(Protocol):
    def check(self, prompt: Sequence[int]) -> None:
        """Raises a `DataError` if the model can't continue this prompt."""

    def __call__(self, prompts: Sequence[Sequence[int]]) -> list[tuple[str, bool]]:
        """Returns the text that follows each prompt, and whether it ended by itself."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictor:
    """Says how an unlabelled row is encoded, and how the model's output for it is read.

    A pipeline's `predictor` method returns one. `Trainer.predict` does the rest: it reads files, keeps the rows in
    order, and reports bad ones.

    Attributes:
        encode: Turns one row into whatever `run` takes. It raises a `DataError` for a bad row. Whatever it counts in
            the tally, such as a cut, appears in that row's `notes`.
        run: Takes a list of encoded rows, and gives a prediction for each of them, in order.
        batch_size: The most rows that `run` gets at once.
        column: The column that an input is put in if it is a bare value, such as a string, and not a dictionary.
        collect: Turns the list of all predictions into what `Trainer.predict` returns.

    Example:
        >>> lengths = trainer.data.Predictor(
        ...     encode=lambda record, tally: record.text("text"),
        ...     run=lambda texts: [{"length": len(text)} for text in texts],
        ... )
        >>> lengths.run(["good", "awful"])
        [{'length': 4}, {'length': 5}]
    """

    encode: Callable[[Record, Tally], Any]
    run: Callable[[Sequence[Any]], Iterable[Any]]
    batch_size: int = 32
    column: str = "text"
    collect: Callable[[list[Any]], Any] = list
