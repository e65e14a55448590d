"""A field that a subclass sets has one value: the one that it set."""

import dataclasses
import inspect

import cloudpickle
import pytest

import trainer
from tests.toy import make_trainer


def subclass(base, name, value, *, annotated, decorated):
    body = {name: value, "__module__": __name__, "__annotations__": {name: type(value)} if annotated else {}}
    body["mentions"] = lambda self: self.deterministic if name == "deterministic" else self.special_tokens_as_text
    cls = type("Own", (base,), body)
    return dataclasses.dataclass(frozen=True, kw_only=True)(cls) if decorated else cls


@pytest.mark.parametrize("value", [True, False])
@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize("decorated", [True, False])
class TestOneValue:
    def test_of_a_step(self, value, annotated, decorated):
        cls = subclass(trainer.TrainStep, "deterministic", value, annotated=annotated, decorated=decorated)
        step = make_trainer(trainstep=cls(), deterministic=not value).trainstep
        assert step.deterministic is step.mentions() is dataclasses.replace(step).deterministic is value
        assert inspect.signature(cls).parameters["deterministic"].default is value  # A config reads it from there.
        assert cls(deterministic=not value).deterministic is not value

    def test_of_a_pipeline(self, value, annotated, decorated):
        cls = subclass(trainer.data.SFT, "special_tokens_as_text", value, annotated=annotated, decorated=decorated)
        pipeline = make_trainer(train_ds=cls(path="rows.jsonl", batch_size=2)).train_ds
        assert pipeline.special_tokens_as_text is pipeline.mentions() is value
        in_a_worker = cloudpickle.loads(cloudpickle.dumps(pipeline))
        assert pipeline.for_evaluation().special_tokens_as_text is in_a_worker.special_tokens_as_text is value


def test_a_list_a_key_and_a_required_field_can_be_set_too():
    class Frozen(trainer.TrainStep):
        freeze = ["body"]

    class Fit(trainer.losses.L2):
        preds, targets = "preds.y", "batch.y"

    assert make_trainer(trainstep=Frozen()).trainstep.freeze == ["body"]
    assert Fit().keys() == {"preds": "preds.y", "targets": "batch.y"}
