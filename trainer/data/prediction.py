"""How a pipeline predicts for rows that have no labels. `inputs.py` reads the rows and runs a `Predictor` on them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trainer.data.example import Tally
from trainer.data.readers import Record

__all__ = ["Predictor"]

Prediction = dict[str, Any]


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
        generates: Whether it follows the runner's `sampling_options`. Otherwise `Trainer.predict` refuses them.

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
    generates: bool = False
