import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config.toys import example, made
from trainer import config
from trainer.errors import ConfigError

with config.imports():
    from tests.config import toys


def value_of(make_ref, *overrides):
    cfg = example()
    cfg.model.anything = make_ref(cfg.ref)
    return config.build(config.override(cfg, overrides)).model.anything


@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.pow]),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_arithmetic_follows_overrides(op, seed, other):
    found = value_of(lambda ref: [op(ref.seed, other), op(other, -ref.seed)], f"seed={seed}")
    assert found == [op(seed, other), op(other, -seed)]


@pytest.mark.parametrize("use", [bool, int, str, list, lambda ref: f"{ref}", lambda ref: ref == 1, lambda ref: ref > 1])
def test_reference_has_no_value_in_the_config_file(use):
    with pytest.raises(ConfigError, match=r"cfg\.ref\.seed has no value"):
        use(example().ref.seed)


def test_unset_fields_give_their_defaults():
    assert value_of(lambda ref: (ref.seed, ref.train_ds.format.header, ref.limits["low"])) == (7, False, 1)
    assert value_of(lambda ref: ref.train_ds.seed, "seed=3") == 3


def test_node_is_built_once_and_shared():
    cfg = example()
    cfg.eval_ds = cfg.ref.train_ds
    cfg.model.anything = {"again": cfg.train_ds}
    made.clear()
    run = config.build(cfg)
    assert len(made) == 1
    assert run.eval_ds is run.train_ds is run.model.anything["again"]
    assert run.optimizer[1] is run.schedules["learning_rate"]


def test_leaf_does_not_build_its_node():
    cfg = example()
    cfg.eval_ds = cfg.ref.train_ds
    cfg.train_ds.path = cfg.ref.eval_ds.mode
    cfg.model.width = cfg.ref.eval_ds.batch_size
    made.clear()
    assert config.build(cfg, "model").width == 4
    assert not made
    assert config.build(cfg).train_ds.path == "keep_end"


def test_path_past_the_arguments_reads_the_built_object():
    assert value_of(lambda ref: ref.train_ds.label_names[1] + "!") == "yes!"
    with pytest.raises(ConfigError, match=r"model\.anything: .*Did you mean 'label_names'"):
        value_of(lambda ref: ref.train_ds.label_name)


def test_derived_value_stands_in_for_none():
    assert value_of(lambda ref: ref.steps) == 25
    assert value_of(lambda ref: ref.steps // 2, "epochs=2", "train_ds.batch_size=10") == 10
    assert value_of(lambda ref: ref.steps, "epochs=2", "steps=3") == 3
    assert config.build(example()).steps is None


def test_reference_starts_at_the_node_it_was_taken_from():
    cfg = example()
    cfg.model.anything = cfg.model.ref.width
    assert config.build(cfg).model.anything == 8
    cfg.model.anything = toys.Format().ref.header
    with pytest.raises(ConfigError, match="not part of this config"):
        config.check(cfg)


def test_part_of_another_config_follows_the_new_root():
    cfg = toys.Run(train_ds=toys.Data(batch_size=10), eval_ds=example().eval_ds)
    assert config.build(cfg).eval_ds.batch_size == 20


@pytest.mark.parametrize(
    ("make_ref", "message"),
    [
        (lambda ref: ref.sed, r"model\.anything: cfg\.ref\.sed: .*Did you mean 'seed'"),
        (lambda ref: ref.model.widht, "Did you mean 'width'"),
        (lambda ref: ref.schedules["learning_rat"], "Did you mean 'learning_rate'"),
        (lambda ref: ref.folder.name, "folder is None"),
        (lambda ref: ref.seed.x, "seed has no 'x'"),
        (lambda ref: ref.seed / 0, r"model\.anything: can't compute \(cfg\.ref\.seed / 0\)"),
        (lambda ref: ref.model, r"cycle: model -> model\.anything -> model"),
        (lambda ref: ref.model.anything, "cycle"),
        (lambda ref: ref.model.anything.x, "cycle"),
        (lambda ref: ref.model.anything + 1, "cycle"),
        (lambda ref: [ref.model.anything], "cycle"),
        (lambda ref: ref, "cycle"),
    ],
)
def test_broken_reference_is_found_by_check(make_ref, message):
    cfg = example()
    cfg.model.anything = make_ref(cfg.ref)
    with pytest.raises(ConfigError, match=message):
        config.check(cfg)
