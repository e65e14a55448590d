"""Subclasses that were written for release 0.1.0, and use a name that their base class has gained since."""

import dataclasses
import functools

import numpy as np
import pytest

import trainer
from tests.toy import arrays, assert_same, make_trainer
from trainer.core import shadowing
from trainer.data import SFT, Dataset, HeldOut, InMemory, Preference
from trainer.data.layouts.rows import PackedRows
from trainer.data.tasks.prompts import prompts_like

frozen = dataclasses.dataclass(frozen=True, kw_only=True)
ROWS = [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad"} for n in range(4)]


def with_own_fields(base):
    """A subclass that has a field for every added name, and a method that reads them all."""
    read = eval(f"lambda self: {{{', '.join(f'self.{name}' for name in shadowing._ADDED_NAMES)}}}")
    fields = [(name, str, "own") for name in shadowing._ADDED_NAMES]
    namespace = {"own_values": read, "__module__": __name__}
    return dataclasses.make_dataclass("Own", fields, bases=(base,), namespace=namespace, frozen=True, kw_only=True)


def doubled(record):
    return {"x": 2 * record["x"]}


def test_a_text_pipeline_keeps_its_own_fields():
    own, plain = (cls(source=ROWS, batch_size=2) for cls in (with_own_fields(Preference), Preference))
    assert_same(next(iter(own)), next(iter(plain)))
    assert HeldOut().take_from(own.dataset)[1].pipeline.own_values() == {"own"}
    assert prompts_like(own).transforms == ()
    assert "Own has a meaning of its own for add_tokens" in own.dataset.notes[-1]


def test_a_step_a_loss_and_an_evaluator_keep_their_own_fields():
    data = InMemory(data=arrays(), batch_size=4)
    run = make_trainer(
        trainstep=with_own_fields(trainer.TrainStep)(),
        train_losses={"fit": with_own_fields(trainer.losses.L2)(preds="preds.y", targets="batch.y")},
        evals={"eval": with_own_fields(trainer.Evaluator)(ds=data)},
    )
    assert_same(run.train()[0].params, make_trainer().train()[0].params)
    assert run.trainstep.own_values() == {"own"} and run.history()[-1]["split"] == "eval"


def test_a_pipeline_that_applies_its_own_transforms_applies_them_once():
    class Arrays(InMemory):
        def load(self):
            examples = [functools.reduce(lambda x, f: f(x), self.transforms, record) for record in self.data]
            return Dataset(pipeline=self, examples=examples, parts=(np.arange(1),), fingerprint="one")

        _load_applies_transforms = False  # As in any direct subclass of `Pipeline`.

    @frozen
    class InAField(Arrays):
        transforms: tuple = (doubled,)

    class InTheClass(Arrays):
        transforms = (doubled,)

    class InAProperty(Arrays):
        transforms = property(lambda self: [doubled])

    for cls in (InAField, InTheClass, InAProperty):
        assert next(iter(cls(data=[{"x": 1}], batch_size=1)))["x"].tolist() == [2]


def test_a_subclass_can_still_change_a_default_or_replace_a_part():
    class Marked(PackedRows):
        def pack(self, *args):
            return super().pack(*args) | {"marked": np.ones(1)}

    @frozen
    class Shouting(SFT):
        transforms: tuple = (lambda row: {**row, "completion": row["completion"].upper()},)
        layout = Marked()

    pipeline = Shouting(source=[{"prompt": "Say", "completion": " hi"}], batch_size=1)
    assert " HI" in pipeline.show(pipeline.dataset.examples[0]) and "marked" in next(iter(pipeline)).sample


@pytest.mark.parametrize("suffix", ["!", "?"])
def test_own_helpers_are_not_called_as_ours_and_own_fields_rebuild_the_cache(suffix):
    @frozen
    class Suffixed(SFT):
        transforms: str = ""

        def encoder(self):
            return self.transforms

        def read_row(self, record, tally):
            return dataclasses.replace(super().read_row(record, tally), prompt="Say" + self.encoder())

    pipeline = Suffixed(source=[{"prompt": "Say", "completion": " hi"}], transforms=suffix, batch_size=1)
    assert f"Say{suffix}" in pipeline.show(pipeline.dataset.examples[0])
