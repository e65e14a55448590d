"""How a pipeline predicts for unlabelled rows: stacked as arrays, packed as tokens, or as prompts to continue.

`inputs.py` reads the rows and runs a `Predictor` on them.
"""

import contextlib
import dataclasses
import itertools
import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trainer.core.keys import lookup, parse_path
from trainer.core.microbatches import each_microbatch
from trainer.core.trees import Tree
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.example import Example, Tally
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.stacked import as_arrays
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.errors import DataError, UserError, suggest
from trainer.sampling.settings import SamplingSettings
from trainer.system import console
from trainer.tokens.layout import sequence_layout

__all__ = ["Predictor"]

Prediction = dict[str, Any]

_WHOLE_RECORD = "the input"  # The column of a bare value that is itself the record, such as a tuple of arrays.
_PROMPTS_AT_ONCE = 512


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


def run_stacked(model: Runner, rows: Sequence[Tree], size: int, key: str = "preds") -> list[Tree]:
    """Returns the value at `key` for each row. A short batch is padded to `size`, so that it is not compiled anew."""
    padded = [*rows, *[rows[-1]] * (size - len(rows))]
    preds = model.apply(jax.tree.map(lambda *leaves: np.stack(leaves), *padded), key)
    # A value of the whole batch, such as an auxiliary loss, belongs to no row.
    return [jax.tree.map(lambda x, n=n: x[n] if x.shape[:1] == (size,) else None, preds) for n in range(len(rows))]


def array_predictor(
    model: Runner, size: int, transform: Callable[[Any, str], Any] = lambda values, _: values, like: Any = None
) -> Predictor:
    """Predicts for records of arrays. The predictions are the model's own `preds`, stacked over all rows.

    Args:
        model: The trained model.
        size: The rows in one forward pass.
        transform: Takes a record's values and its origin, and returns what the model takes.
        like: A training record before `transform`, if one is known. Inputs are given its dtypes.
    """
    paths = [parse_path(key) for key in model.input_keys if key.startswith("batch")]
    needed = list(dict.fromkeys(path[1] for path in paths)) if all(len(path) > 1 for path in paths) else []
    trained_on = None if like is None else as_arrays(transform(like, "the first training record"), numeric=False)
    names = needed or (list(like) if isinstance(like, Mapping) else [])
    is_one_column = len(names) == 1 and isinstance(names[0], str) and (like is None or isinstance(like, Mapping))
    first_shapes: list[Tree] = []

    def encode(record: Record, tally: Tally) -> Tree:
        values = record.values.get(_WHOLE_RECORD, record.values)
        if not isinstance(values, Mapping) and isinstance(like, Mapping):
            raise DataError(f"give dictionaries or a dictionary of arrays, with the model's inputs among {names}.")
        values = transform(_converted(values, like), record.origin)
        if isinstance(values, Mapping):
            if missing := [name for name in needed if name not in values]:
                raise DataError(f"the model reads {missing[0]!r}, which is missing. {suggest(missing[0], values)}")
            kept = needed or (trained_on if isinstance(trained_on, Mapping) else values)
            values = {name: values[name] for name in kept if name in values}
        arrays = as_arrays(_converted(values, trained_on, same_shape=True), "the input")
        shapes = jax.tree.map(np.shape, arrays)
        if not first_shapes:
            first_shapes.append(shapes)
        if shapes != first_shapes[0]:
            raise DataError(f"its shapes are {shapes}, and those of the first row are {first_shapes[0]}.")
        return arrays

    def collect(rows: list[Tree]) -> Tree:
        if not rows:
            raise DataError("the inputs hold no rows.")
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)

    return Predictor(
        encode=encode,
        run=lambda rows: run_stacked(model, rows, size),
        batch_size=size,
        column=str(names[0]) if is_one_column else _WHOLE_RECORD,
        collect=collect,
    )


def _converted(value: Any, like: Any, name: str = "the input", *, same_shape: bool = False) -> Any:
    """Gives `value` the dtypes of the arrays in `like`. A file holds lists, and a table holds numbers as text."""
    if isinstance(value, Mapping) and isinstance(like, Mapping):
        return {key: _converted(x, like.get(key), repr(key), same_shape=same_shape) for key, x in value.items()}
    if isinstance(value, tuple) and isinstance(like, tuple) and len(value) == len(like):
        return tuple(_converted(*pair, name, same_shape=same_shape) for pair in zip(value, like, strict=True))
    if not isinstance(like, np.ndarray | np.generic) or like.dtype.kind in "OSU":
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    array = np.asarray(None)
    with contextlib.suppress(ValueError):
        array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise DataError(f"{name} should be a number or an array of numbers, but is {reprlib.repr(value)}.")
    if like.dtype.kind in "biu" and (array.astype(like.dtype) != array).any():
        raise DataError(f"{name} was {like.dtype} in training, which can't hold {reprlib.repr(array.tolist())}.")
    if same_shape and array.shape != like.shape:
        raise DataError(f"{name} has the shape {array.shape}, and had {like.shape} in training.")
    return array.astype(like.dtype)


@dataclasses.dataclass(frozen=True)
class Output:
    """One example, with the model's output for the microbatch that it was packed in."""

    example: Example
    _preds: Tree
    _row: int
    _slot: int
    _places: np.ndarray

    def for_example(self, key: str) -> np.ndarray:
        """This example's entry in an output of shape `[rows, slots, ...]`, such as `"preds.logits"`."""
        return lookup({"preds": self._preds}, key)[self._row, self._slot]

    def for_tokens(self, key: str) -> np.ndarray:
        """The entries of this example's tokens in an output of shape `[rows, width, ...]`."""
        return lookup({"preds": self._preds}, key)[self._row, self._places]


def packed_predictor(
    model: Runner,
    make_batcher: Callable[[Example], Batcher],
    encode: Callable[[Record, Tally], Iterable[Example]],
    read: Callable[[Sequence[Output]], Prediction],
    batch_size: int,
) -> Predictor:
    """Packs the examples of many rows together, and gives `read` the outputs of each row's own examples."""
    batchers: list[Batcher] = []

    def outputs_of(examples: Sequence[Example]) -> Iterator[Output]:
        numbered = [example.with_values(example_ids=np.int32(number)) for number, example in enumerate(examples)]
        if not batchers:
            batchers.append(make_batcher(numbered[0]))
        outputs = {}
        for microbatch in each_microbatch(batchers[0](numbered).arrays):
            preds = model.apply(microbatch)
            for row, slot in np.argwhere(microbatch["example_mask"]):
                number, places = microbatch["example_ids"][row, slot], microbatch["segment_ids"][row] == slot + 1
                outputs[number] = Output(examples[number], preds, row, slot, places)
        return (outputs[number] for number in range(len(examples)))

    def run(rows: Sequence[list[Example]]) -> list[Prediction]:
        examples = [example for row in rows for example in row]
        starts = range(0, len(examples), batch_size)
        outputs = (output for start in starts for output in outputs_of(examples[start : start + batch_size]))
        return [read([next(outputs) for _ in row]) for row in rows]

    return Predictor(encode=lambda record, tally: list(encode(record, tally)), run=run, batch_size=batch_size)


def generating_predictor(
    model: Runner, tokenizer: Tokenizer, prompt_ids: Callable[[Record, Tally], Sequence[int]]
) -> Predictor:
    """Has a language model continue each row's prompt."""
    options = dict(model.sampling_options)
    seed = options.pop("seed", 0)
    sampler = model.sampler(tokenizer, SamplingSettings(**options))
    row_numbers = itertools.count()  # Each prompt has random draws of its own.

    def encode(record: Record, tally: Tally) -> Sequence[int]:
        if not len(ids := prompt_ids(record, tally)):
            raise DataError("the prompt is empty.")
        try:
            sampler.check([ids])
        except UserError as error:
            raise DataError(str(error)) from None
        return ids

    def run(prompts: Sequence[Sequence[int]]) -> list[Prediction]:
        numbers = [next(row_numbers) for _ in prompts]
        answers = sampler(language_model_params(model), prompts, seed=seed, numbers=numbers)
        if cut := sum(not answer.ended for answer in answers):
            console.say(f"{cut:,} of {len(answers):,} answers were cut at max_new_tokens.")
        return [{"text": answer.text, "ended": answer.ended} for answer in answers]

    return Predictor(encode=encode, run=run, batch_size=_PROMPTS_AT_ONCE, column="prompt", generates=True)


def language_model_params(model: Runner) -> Tree:
    """The weights to sample from. A microbatch of two tokens in each row is enough to find their shapes."""
    row = sequence_layout([0, 0]) | {"segment_ids": np.ones(2, np.int32)}
    row |= {"encoder_input_ids": row["input_ids"], "encoder_segment_ids": row["segment_ids"]}
    return model.params({name: np.tile(column, (model.shards, 1)) for name, column in row.items()})


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def best_label(names: Sequence[str], logits: np.ndarray) -> Prediction:
    """The most likely label and its probability, and the probability of every label."""
    scores = dict(zip(names, softmax(logits).tolist(), strict=True))
    label = max(scores, key=scores.__getitem__)
    return {"label": label, "score": scores[label], "scores": scores}
