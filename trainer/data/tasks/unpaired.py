"""Completions that are each marked as desirable or not, for KTO."""

import dataclasses
import itertools
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from trainer.core.from_root import from_root
from trainer.data.chat.columns import is_pair
from trainer.data.chat.pretokenized import is_pretokenized
from trainer.data.chat.rows import Row, read_pair
from trainer.data.dataset import Computed, Dataset, Numbers, Order
from trainer.data.example import Example, Tally, group_number
from trainer.data.feed import Feed
from trainer.data.model_columns import ModelColumn, wanted
from trainer.data.readers import Record
from trainer.data.runner import Runner
from trainer.data.tasks.preference import check_reference, is_scored_in_step, reference_in_step
from trainer.data.tasks.sft import LABEL_COLUMNS, SFT
from trainer.errors import ConfigError, DataError
from trainer.losses.preference.pairs import completion_log_probs
from trainer.system import files
from trainer.tokens.layout import pair_layout, sequence_layout
from trainer.tokens.scores import IGNORE_INDEX

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_NO_PARTNER = -1
_MOST_IMBALANCE = 4 / 3  # The authors of KTO advise weights that keep the two kinds within this ratio.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unpaired(SFT):
    """Rows in any layout of `SFT` with a boolean `label`, or preference pairs, each of which gives two examples.

    Train on it with `trainer.losses.KTO`. If the loss needs mismatched completions, each example gets a *partner*, and
    is laid out as a pair: its prompt, its own completion and then its partner's. Partners stay the same in every epoch,
    so the reference scores each example only once.

    Attributes:
        last_turn_only: Whether the label of a chat is about its last assistant turn alone.
        reference_model: The reference: a hub name, folder, module or `FrozenModel`. By default the model before
            the first update.
        reference_in_step: As in `Preference`.
        partner_block: The first epoch is divided into blocks of so many examples, and an example's partner is the
            nearest one before it in its block that has another prompt. By default it is `batch_size`, and at least 2.

    Example:
        >>> rows = [{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}]
        >>> pipeline = trainer.data.Unpaired(source=rows, batch_size=2)
        >>> [bool(example.values["desirable"]) for example in pipeline.dataset.examples]
        [True, False]
    """

    _compares_answers = True

    last_turn_only: bool = True
    reference_model: str | object | None = None
    reference_in_step: bool = from_root("model.freeze_vision", False)
    partner_block: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partner_block is not None and self.partner_block < 2:
            raise ConfigError(f"partner_block must be at least 2, not {self.partner_block}.")

    @property
    def other_columns(self) -> Collection[str]:
        return [*super().other_columns, *LABEL_COLUMNS]

    def read_row(self, record: Record, tally: Tally) -> Row:
        """Reads the prompt with one completion, or with the chosen and the rejected one."""
        if not is_pair(record):
            return super().read_row(record, tally)
        return read_pair(record, tally, use_chat_template=self.use_chat_template, also_used=super().other_columns)

    def load(self) -> Dataset:
        dataset = super().load()
        examples = (dataset.examples[number] for number in dataset.numbers)
        starts, desirable = np.array(
            [(_completion_start(example), example.values["desirable"]) for example in examples]
        ).T
        good, bad = int(desirable.sum()), int(len(desirable) - desirable.sum())
        note = f"examples: {good:,} desirable and {bad:,} undesirable"
        if 0 < _MOST_IMBALANCE * min(good, bad) < max(good, bad):
            rare, weight = ("desirable", bad / good) if good < bad else ("undesirable", good / bad)
            note += f", which count the same if the loss's {rare}_weight is {weight:.3g} times the other weight"
        columns = {"prompt_length": starts.astype(np.int32)}
        return dataclasses.replace(dataset, columns=columns).with_notes(note)

    def feed(self, train: Dataset) -> Feed:
        if len(kinds := {bool(train.examples[number].values["desirable"]) for number in train.numbers}) < 2:
            raise DataError(
                f"all {len(train):,} training examples are {'desirable' if True in kinds else 'undesirable'}, and KTO "
                "needs both kinds. Check the column 'label'. To imitate good answers alone, use SFT."
            )
        return super().feed(train)

    def prepare(self, dataset: Dataset, blocks: Sequence[Numbers], model: Runner) -> Dataset:
        assert dataset.sizes is not None
        partners = np.full(len(dataset.examples), _NO_PARTNER, np.int32)
        if "batch.partner_ids" in model.wanted_keys:
            self._choose_partners(dataset, partners)
        starts = dataset.columns["prompt_length"]
        borrowed = np.minimum((dataset.sizes - starts)[partners], self.max_length - starts)
        borrowed[partners == _NO_PARTNER] = 0
        image_id = self.images.processor.image_token_id if self.images else None
        paired = dataclasses.replace(
            dataset,
            examples=_with_partners(dataset.examples, partners, self.max_length, image_id),
            sizes=dataset.sizes + borrowed,
            fingerprint=files.digest(dataset.fingerprint, partners.tobytes()),  # The saved reference scores go by it.
        )
        return super().prepare(paired, blocks, model)

    def columns_to_compute(self, dataset: Dataset, model: Runner) -> Mapping[str, ModelColumn]:
        check_reference(self.reference_model, self)
        if is_scored_in_step(self.reference_model, model):
            return wanted(self.model_columns, model)
        scores = ModelColumn(read=completion_log_probs, shape=(2,), model=self.reference_model)
        return wanted({"reference_log_probs": scores, **self.model_columns}, model)

    @property
    def step_columns(self) -> Mapping[str, ModelColumn]:
        return reference_in_step(self.reference_model) if self.reference_in_step else {}

    def for_evaluation(self) -> Self:
        # An evaluator's own batch size must not change the results.
        return dataclasses.replace(super().for_evaluation(), partner_block=self._block_size)

    def show(self, example: Example) -> str:
        return f"{super().show(example)}\n({'desirable' if example.values['desirable'] else 'undesirable'})"

    def _encode_text(self, record: Record, tally: Tally) -> Iterable[Example]:
        if is_pretokenized(record, "input_ids") or not is_pair(record):
            label = np.array(_read_label(record))
            yield from (example.with_values(desirable=label) for example in super()._encode_text(record, tally))
            return
        row = self.read_row(record, tally)
        for completion, is_chosen in zip(row.completions, (True, False), strict=True):
            for ids, is_target in self.tokenize(dataclasses.replace(row, completions=(completion,)), tally):
                values = {"desirable": np.array(is_chosen)}
                yield Example(tokens=sequence_layout(ids, is_target), values=values, group=row.group)

    @property
    def _joins_turns(self) -> bool:
        return False  # The loss takes each answer as an example.

    @property
    def _block_size(self) -> int:
        return self.partner_block or max(2, self.batch_size)

    def _prompts_of(self, dataset: Dataset) -> np.ndarray:
        """A number for each example's prompt. With images, the groups won't do: they join all rows that share one."""
        assert dataset.groups is not None
        if self.images is None:
            return dataset.groups

        def number(example: Example) -> int:
            digests = [image["digest"] for image in example.info["images"]]
            return group_number(str([example.tokens["input_ids"][: _completion_start(example)].tolist(), digests]))

        return np.array([number(example) for example in dataset.examples])

    def _choose_partners(self, dataset: Dataset, partners: np.ndarray) -> None:
        """Fills in `partners`. If a whole block has one prompt, the search goes on through the earlier blocks."""
        prompts = self._prompts_of(dataset)
        order = Order([dataset.numbers], (), self.seed % 2**32 if self.shuffle else None)
        numbers, _ = order.take(0, len(dataset))
        blocks = (numbers[start : start + self._block_size] for start in range(0, len(numbers), self._block_size))
        for ring in (numbers, *blocks):
            groups, partner = prompts[ring].tolist(), _NO_PARTNER
            for place in range(1 - len(ring), len(ring)):  # Twice around, so that the first examples get one too.
                if groups[place] != groups[place - 1]:
                    partner = ring[place - 1]
                if partner != _NO_PARTNER and place >= 0:
                    partners[ring[place]] = partner


def _with_partners(
    examples: Sequence[Example], partners: np.ndarray, max_length: int, image_id: int | None
) -> Computed:
    """The examples in the layout of pairs. A partner's completion, if there is one, is cut before any image."""

    def as_pair(number: int) -> Example:
        example, partner = examples[number], partners[number]
        ids, labels = example.tokens["input_ids"].tolist(), example.tokens["labels"]
        start, mismatched = _completion_start(example), []
        if partner != _NO_PARTNER:
            other = examples[partner]
            other_start = _completion_start(other)
            borrowed = other.tokens["input_ids"][other_start:][: max_length - start].tolist()
            mismatched = list(itertools.takewhile(lambda token: token != image_id, borrowed))
            labels = np.concatenate([labels, other.tokens["labels"][other_start:][: len(mismatched)]])
        tokens = pair_layout(ids[:start], ids[start:], mismatched) | {"labels": labels}
        return dataclasses.replace(example, tokens=tokens).with_values(partner_ids=partner)

    return Computed(len(examples), as_pair)


def _completion_start(example: Example) -> int:
    return int(np.argmax(example.tokens["labels"] != IGNORE_INDEX))


def _read_label(record: Record) -> bool:
    column = next(filter(record.has, LABEL_COLUMNS), "label")
    value = record.get(column)
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise DataError(f"column {column!r} should be true or false, or 1 or 0, but is {reprlib.repr(value)}.")
    return label
