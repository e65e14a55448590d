"""Fields that follow the trainer's."""

import copy
import dataclasses
import pathlib
import pickle
import pprint
import pydoc
from dataclasses import replace
from typing import ClassVar

import flax.linen as nn
import numpy as np
import pytest

import trainer
from tests.toy import Mlp, arrays, make_trainer, write_rows
from trainer import config
from trainer.checkpoints import Chain, InitTransform
from trainer.config import from_root
from trainer.config.nodes import Recorder
from trainer.core.from_root import inherit, is_given
from trainer.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seeded(InitTransform):
    seed: int = from_root("seed", 0)
    size: int = 1

    def __post_init__(self):
        object.__setattr__(self, "double", 2 * self.size)


def test_help_repr_and_comparisons_work_outside_a_trainer():
    step = trainer.TrainStep()
    assert "model=<the trainer's model>" in repr(step) and "<the trainer's optimizer>" in pprint.pformat(step)
    assert "train_ds" in pydoc.render_doc(trainer.Trainer)
    assert step == replace(step) and hash(step) == hash(replace(step))
    with pytest.raises(ConfigError, match="TrainStep has no model: pass it"):
        _ = step.model


def test_an_unset_field_follows_the_root_after_replace():
    held = trainer.data.InMemory(data=arrays(), batch_size=4)
    run = make_trainer(
        seed=5, train_ds=replace(held, batch_size=2), eval_ds=held, evals={"e": replace(trainer.Evaluator(), every=10)}
    )
    assert run.train_ds.seed == 5 and run.evals["e"].ds is run.eval_ds and run.evals["e"].losses == run.train_losses
    other = replace(run, seed=1)
    assert (other.train_ds.seed, other.trainstep.rng_streams.seed, other.evals["e"].ds.seed) == (1, 1, 1)
    assert run.train_ds.seed == 5


def test_a_text_pipeline_keeps_the_models_tokenizer_after_replace():
    root = {"seed": 0, "model": {"pretrained": "some/model"}}
    bound = inherit(replace(trainer.data.SFT(path="a.jsonl", batch_size=2), max_length=256), root)
    for pipeline in (bound, replace(bound, batch_size=4), pickle.loads(pickle.dumps(bound)), copy.deepcopy(bound)):
        assert pipeline.tokenizer == "some/model" and not is_given(pipeline, "tokenizer")


def test_a_value_given_to_replace_stays_even_if_it_equals_the_old_one():
    assert inherit(replace(Seeded(), seed=0), {"seed": 5}).seed == 0
    assert inherit(replace(inherit(Seeded(), {"seed": 5}), seed=5), {"seed": 6}).seed == 5


def test_fields_are_found_in_lists_tuples_and_modules():
    class Model(nn.Module):
        seed: int = from_root("seed", 0)

        def __call__(self):
            return self.seed

    run = make_trainer(seed=5, init_transform=Chain([Chain((Seeded(size=2),)), Seeded(seed=1)]))
    inner, given = run.trainstep.init_transform.transforms
    assert (inner.transforms[0].seed, inner.transforms[0].double, given.seed) == (5, 4, 1)
    assert inherit(Model(), run).apply({}) == 5
    rows = [{"x": np.zeros(1)}]
    assert inherit(rows, run) is rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counted(trainer.data.SFT):
    calls: ClassVar[list[str]] = []

    def load(self):
        self.calls.append(pathlib.Path(self.path).stem)
        return super().load()

    def learn_from(self, train):
        if train.notes != ("learned",):
            self.calls.append("learn")
            return replace(train, notes=("learned",))
        return train


def test_a_schedule_that_follows_the_epochs_does_not_load_the_data_again(tmp_path):
    rows = [{"prompt": f"{n} is", "completion": " blue"} for n in range(9)]
    cfg = config.load("sft")
    cfg.model = Recorder(Mlp, "tests.toy.Mlp")()
    cfg.train_ds = Recorder(Counted, f"{__name__}.Counted")(path=write_rows(tmp_path / "a.jsonl", rows), batch_size=2)
    run = config.build(config.override(cfg, [f"eval_ds.path={write_rows(tmp_path / 'b.jsonl', rows)}", "num_epochs=2"]))
    assert run.schedules["learning_rate"].total_steps == run.total_steps == 9
    assert Counted.calls == ["a", "learn", "b"]


def test_from_root_as_an_argument_is_an_error():
    with pytest.raises(ConfigError, match=r"only as the default .* cfg\.ref\.num_train_steps"):
        make_trainer(init_transform=Seeded(size=1, seed=from_root("num_train_steps")))
