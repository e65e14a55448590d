"""Pairs of a chosen and a rejected completion."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from trainer.core.from_root import from_root
from trainer.data.chat import turns
from trainer.data.chat.columns import is_pair
from trainer.data.chat.messages import is_trained
from trainer.data.chat.pretokenized import is_pretokenized, read_pair_ids
from trainer.data.chat.rows import Row, read_demonstration, read_pair, shared_length
from trainer.data.chat.splitting import Split
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.chat.truncation import TruncationMode, check_truncation_mode
from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.layouts.rows import SIDES, PaddedPairs
from trainer.data.model_columns import ModelColumn, wanted
from trainer.data.predictors import Output, Prediction, Predictor
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.chat_encoder import EMPTIED, ChatEncoder
from trainer.data.tasks.chat_pipeline import ChatPipeline
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError
from trainer.hf.added_tokens import missing_from
from trainer.losses.preference.pairs import completion_log_probs
from trainer.tokens.layout import pair_layout, sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

PairIds = tuple[list[int], list[int], list[int]]
"""The ids of the prompt, the chosen and the rejected completion."""

_REWARDS = "preds.rewards"
_NOTHING_TO_SCORE = "dropped: a completion has no token to score"
_REFERENCE = "reference_log_probs"
_REFERENCE_COLUMNS = ("reference_chosen_log_probs", "reference_rejected_log_probs")


class _ReferenceScores(ModelColumn):
    takes_trees = True

    def _identity(self, name: str) -> tuple[str, ...]:
        return ()  # `read` is ours, so the examples and the weights decide the scores.

    def _progress(self, name: str, count: int) -> str:
        return f"Scoring {count:,} pairs with the reference model."


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairEncoder(ChatEncoder):
    """Tokenizes a row with a chosen and a rejected completion."""

    extra_columns: Sequence[str]

    def pair_ids(self, row: Row, tally: Tally) -> PairIds | None:
        """The pair's ids within `max_length`, or None if it is dropped."""
        if any(side and not isinstance(side, str) and not any(map(is_trained, side)) for side in row.completions):
            tally.count("dropped: a completion has no answer that is marked to be trained")
            return None
        row, tokens = self.split_row(row, tally)
        if tokens.has_emptied_turn:
            tally.count(EMPTIED)
            return None
        return self.cut_pair(*self.truncation.drop_old_turns(row, tokens, tally), tally)

    def cut_pair(self, row: Row, tokens: Split, tally: Tally) -> PairIds | None:
        """The ids within `max_length`, or None if what is left teaches nothing."""
        truncation = self.truncation
        if (cut := truncation.cut(row, tokens, tally)) is None:
            return None
        prompt = cut.apply(tokens.prompt)
        chosen, rejected = (ids[: self.max_length - len(prompt)] for ids in tokens.completions)
        if () in row.completions or min(len(chosen), len(rejected)) < (1 if prompt else 2):
            tally.count(_NOTHING_TO_SCORE)
            return None
        if tokens.completions[0] == tokens.completions[1]:
            tally.count("have the same chosen and rejected tokens, so they teach no preference")
        elif chosen == rejected:
            tally.count(f"dropped: chosen and rejected differ only beyond {truncation.limit}")
            return None
        elif _one_starts_the_other(row):
            tally.count("have one completion that is the start of the other")
        return prompt, chosen, rejected

    def target_masks(self, row: Row) -> list[list[bool]]:
        """Marks the targets in each completion. There are no masks if all of their tokens are targets."""
        if not any(turns.has_context(side, self.assistant_turns_only) for side in row.completions):
            return []
        row, tokens = self.split_row(row, Tally())
        return turns.completion_masks(self.tokenizer, row, tokens, self.assistant_turns_only)

    def ids_to_score(self, row: Row, tally: Tally) -> tuple[list[int], list[list[int]]]:
        """The ids of the prompt and of one completion or two, for a reward model. No row is dropped."""
        if () in row.completions:
            raise DataError("the chat has no answer to score.")
        truncation = self.truncation
        if truncation.mode == "drop":
            truncation = dataclasses.replace(truncation, mode="keep_end")
        row, tokens = truncation.drop_old_turns(*self.split_row(row, tally), tally)
        if (cut := truncation.cut(row, tokens, tally)) is None:
            raise DataError(f"the prompt leaves no room for a completion within {truncation.limit}.")
        prompt = cut.apply(tokens.prompt)
        return prompt, [ids[: self.max_length - len(prompt)] for ids in tokens.completions]

    def values(self, record: Record) -> dict[str, np.ndarray]:
        """The row's extra columns, and its reference log-probabilities if it has them."""
        values = {f"extras/{name}": np.array(_nested_number(record, name), np.float32) for name in self.extra_columns}
        given = [column for column in _REFERENCE_COLUMNS if record.has(column)]
        if len(given) == 1:
            raise DataError(f"only {given[0]!r} is given. Give both of {_REFERENCE_COLUMNS}, or neither.")
        if given:
            values[_REFERENCE] = np.array([record.number(column) for column in given], np.float32)
        return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference(ChatPipeline):
    """Preference pairs, each laid out as its prompt, once, followed by both completions.

    `max_length` limits the prompt plus one completion.

    A subclass can replace any of the steps: `read_row`, `tokenize_pair`, `pair_values` and `pair_tokens`.

    Attributes:
        truncation_mode: For a row that is too long, "keep_end" shortens the prompt from its start, whole turns first;
            "keep_start" cuts only the end; "drop" drops the row.
        assistant_turns_only: Leaves the tool and user turns inside a completion out of the loss.
        extra_columns: Numeric columns to carry into the batch as `extras/<name>`. A dot reaches into an object, as in
            "metadata.score_chosen".
        reference_model: The reference: a hub name, folder, module or `FrozenModel`. By default the model before
            the first update. Reference columns in the data win over both.
        reference_in_step: Whether the default reference runs in each step, where it shares the output of a frozen
            image encoder, and not once before training. By default it does if the model has such an encoder.
    """

    _encoder_class: ClassVar[type[PairEncoder]] = PairEncoder
    _compares_answers = True

    truncation_mode: TruncationMode = "keep_end"
    assistant_turns_only: bool = True
    extra_columns: str | Sequence[str] = ()
    reference_model: str | object | None = None
    reference_in_step: bool = from_root("model.freeze_vision", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_truncation_mode(self.truncation_mode)

    @functools.cached_property
    def chat_encoder(self) -> PairEncoder:
        return self._encoder_class(
            **self._chat_settings(),
            truncation_mode=self.truncation_mode,
            assistant_turns_only=self.assistant_turns_only,
            extra_columns=self._extra_names,
        )

    def columns_to_compute(self, dataset: Dataset, model: Runner) -> Mapping[str, ModelColumn]:
        check_reference(self.reference_model, self)
        columns = dict(self.model_columns)
        if _REFERENCE not in dataset.examples[0].values and not is_scored_in_step(self.reference_model, model):
            scores = _ReferenceScores(read=completion_log_probs, shape=(2,), model=self.reference_model)
            columns.setdefault(_REFERENCE, scores)
        return wanted(columns, model)

    @property
    def step_columns(self) -> Mapping[str, ModelColumn]:
        return reference_in_step(self.reference_model) if self.reference_in_step else {}

    @property
    def other_columns(self) -> Collection[str]:
        return [*super().other_columns, *self._extra_names]

    @property
    def largest_size(self) -> int:
        return 2 * self.max_length  # The limit is on the prompt with one of the two completions.

    def predictor(self, model: Runner) -> Predictor:
        """A reward model scores each row's completions. Any other model answers the row's prompt."""
        if _REWARDS not in model.wanted_keys:
            return super().predictor(model)
        return dataclasses.replace(TokenPipeline.predictor(self, model), column="prompt")

    def encode_input(self, record: Record, tally: Tally) -> Iterable[Example]:
        return self._with_images(self._encode_to_score, record, tally)

    def _encode_to_score(self, record: Record, tally: Tally) -> Iterable[Example]:
        if is_pair(record):
            row = self.read_row(record, tally)
        else:
            also_used = super().other_columns
            row = read_demonstration(record, tally, use_chat_template=self.use_chat_template, also_used=also_used)
        prompt, sides = self.chat_encoder.ids_to_score(row, tally)
        is_a_pair = len(sides) == 2
        yield Example(
            tokens=self.pair_tokens(prompt, sides[0], sides[1] if is_a_pair else []), info={"is_pair": is_a_pair}
        )

    def read_prediction(self, outputs: Sequence[Output]) -> Prediction:
        first, second = outputs[0].for_example(_REWARDS).tolist()
        if outputs[0].example.info["is_pair"]:
            return {"chosen_reward": first, "rejected_reward": second}
        return {"reward": first}

    def read_row(self, record: Record, tally: Tally) -> Row:
        """The prompt and both completions, as text or messages, from any layout."""
        return read_pair(record, tally, use_chat_template=self.use_chat_template, also_used=self.other_columns)

    def tokenize_pair(self, row: Row, tally: Tally) -> PairIds | None:
        """The pair's ids within `max_length`, or None if it is dropped."""
        return self.chat_encoder.pair_ids(row, tally)

    def pair_values(self, record: Record) -> dict[str, np.ndarray]:
        """The row's numbers: its extra columns, and its reference log-probabilities if it has them."""
        return self.chat_encoder.values(record)

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        """The example's token columns."""
        return pair_layout(prompt, chosen, rejected)

    def completion_labels(self, columns: Mapping[str, np.ndarray], side: int) -> np.ndarray:
        """The part of the columns from `pair_tokens` that holds the chosen (0) or rejected (1) labels, as a view."""
        places = np.flatnonzero(columns["branch_ids"] == side + 1)
        return columns["labels"][places[0] : places[-1] + 1]

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        if is_pretokenized(record, "chosen_ids", "chosen_input_ids"):
            tokens = read_pair_ids(record, self.loaded_tokenizer)
            row = Row(prompt=str(tokens.prompt), completions=("", ""), record=record)
            values, ids = self.pair_values(record), self.chat_encoder.cut_pair(row, tokens, tally)
        else:
            row = self.read_row(record, tally)
            values, ids = self.pair_values(record), self.tokenize_pair(row, tally)
        if ids is None:
            return
        if self._leave_out_context(columns := self.pair_tokens(*ids), row):
            yield Example(tokens=columns, values=values, group=row.group)
        else:
            tally.count(_NOTHING_TO_SCORE)

    def _leave_out_context(self, columns: dict[str, np.ndarray], row: Row) -> bool:
        """Takes the turns that are context only out of the labels. Returns whether both sides have targets left."""
        for side, mask in enumerate(self.chat_encoder.target_masks(row)):
            labels = self.completion_labels(columns, side)
            labels[~np.array(mask[: len(labels)])] = IGNORE_INDEX
            if (labels == IGNORE_INDEX).all():
                return False
        return True

    @property
    def _extra_names(self) -> Sequence[str]:
        return [self.extra_columns] if isinstance(self.extra_columns, str) else self.extra_columns


def reference_in_step(reference_model: object) -> dict[str, ModelColumn]:
    """The reference's scores, as a column for the step to compute. Another model would share nothing with it."""
    return {_REFERENCE: ModelColumn(read=completion_log_probs, shape=(2,))} if reference_model is None else {}


def is_scored_in_step(reference_model: object, model: Runner) -> bool:
    return reference_model is None and _REFERENCE in model.step_columns


def check_reference(reference_model: object, pipeline: TokenPipeline) -> None:
    """Raises if a reference that is given by name would read the pipeline's ids as other tokens."""
    if isinstance(reference_model, str):
        missing = missing_from(reference_model, pipeline.add_tokens)
        theirs = Tokenizer.load(reference_model, add_tokens=missing).hf.get_vocab()
        if theirs != pipeline.loaded_tokenizer.hf.get_vocab():
            raise ConfigError(f"reference_model: {reference_model} has another vocabulary than the model.")


def _one_starts_the_other(row: Row) -> bool:
    chosen, rejected = (
        side if isinstance(side, str) else "".join(str(message.get("content", "")) for message in side)
        for side in row.completions
    )
    return 0 < shared_length(chosen, rejected) == min(len(chosen), len(rejected)) < max(len(chosen), len(rejected))


def _nested_number(record: Record, name: str) -> float:
    outer, dot, inner = name.partition(".")
    if record.has(name) or not dot or not record.has(outer) or not isinstance(record.get(outer), Mapping):
        return record.number(name)
    try:
        return _nested_number(Record(dict(record.get(outer))), inner)
    except DataError as error:
        raise DataError(f"in column {outer!r}, {error}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddedPreference(Preference):
    """The same pairs and tokens as `Preference`, in the layout of `concatenated_inputs`.

    A microbatch of B pairs has `concatenated_input_ids`, `concatenated_attention_mask` and `concatenated_labels`,
    [2B, T] with the chosen rows first and the padding on the right, and `example_mask` and other values as [B, ...].
    T is one of at most three lengths, and never more than `max_length`.
    """

    layout = PaddedPairs()

    @property
    def largest_size(self) -> int:
        return self.max_length

    def pair_tokens(self, prompt: list[int], chosen: list[int], rejected: list[int]) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        for side, completion in zip(SIDES, (chosen, rejected), strict=True):
            sequence = sequence_layout(prompt + completion, [False] * len(prompt) + [True] * len(completion))
            columns |= {f"{side}_{name}": sequence[name] for name in ("input_ids", "labels")}
            columns[f"{side}_attention_mask"] = np.ones_like(sequence["input_ids"])
        return columns

    def completion_labels(self, columns: Mapping[str, np.ndarray], side: int) -> np.ndarray:
        labels = columns[f"{SIDES[side]}_labels"]
        return labels[np.argmax(labels != IGNORE_INDEX) :]

    def show(self, example: Example) -> str:
        show, names = super().show, ("input_ids", "labels")
        sides = {side: Example(tokens={name: example.tokens[f"{side}_{name}"] for name in names}) for side in SIDES}
        return "\n".join(f"{side}: {show(sequence)}" for side, sequence in sides.items())
