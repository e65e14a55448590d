import json
import pathlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config.toys import Color, Format, example
from trainer import config
from trainer.core.keys import lookup
from trainer.errors import ConfigError


def built(*overrides):
    return config.build(config.override(example(), overrides))


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("name=007", "007"),
        ("name=1e3", "1e3"),
        ("name=true", "true"),
        ("name=a=b", "a=b"),
        ("name=", ""),
        ("name='None'", "None"),
        ("name=[a,b]", "[a,b]"),
        ("name={{ message }}", "{{ message }}"),
        ("seed=1e3", 1000),
        ("steps=1_000", 1000),
        ("epochs=2", 2.0),
        ("eval_ds=None", None),
        ("folder=a/b", pathlib.Path("a/b")),
        ("train_ds.path=None", None),
        ("train_ds.path=[a.jsonl, 007, 'c,d']", ["a.jsonl", "007", "c,d"]),
        ("train_ds.path=[ab]*.jsonl", "[ab]*.jsonl"),
        ("train_ds.path=[]", []),
        ("train_ds.format.header=true", True),
        ("train_ds.format.header=0", False),
        (r"train_ds.format.delimiter='\t'", "\t"),
        ("train_ds.columns.prompt=007", "007"),
        ('train_ds.columns["a=b.c"]=x', "x"),
        ("train_ds.columns={prompt: q, 'chosen': 1}", {"prompt": "q", "chosen": "1"}),
        ("train_ds.seed=5", 5),
        ("limits.low=3", 3),
        ("model.shape=[2,3]", (2, 3)),
        ("model.shape[0]=5", 5),
        ("model.color=blue", Color.BLUE),
        ("model.values=1e-3", 0.001),
        ("model.anything={a: [1, 2.5, x, None], b: false}", {"a": [1, 2.5, "x", None], "b": False}),
        ("schedules.learning_rate=1e-4", 1e-4),
    ],
)
def test_value_is_read_by_the_annotation(assignment, expected):
    path = assignment.rpartition("=")[0] if '["' in assignment else assignment.partition("=")[0]
    found = lookup(built(assignment), path)
    assert (found, type(found)) == (expected, type(expected))


def test_default_instance_keeps_its_other_fields():
    assert built("train_ds.format.delimiter=;").train_ds.format == Format(delimiter=";", header=False)


def test_variadic_argument_by_index_and_node_replaced_by_number():
    assert built("optimizer[0].max_norm=2", "schedules.learning_rate=0.1").optimizer == (("clip", 2.0), 0.1)


def test_overriding_a_reference_leaves_its_source():
    run = built("eval_ds.batch_size=3")
    assert (run.train_ds.batch_size, run.eval_ds.batch_size) == (4, 3)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("seed", "PATH=VALUE"),
        ("a..b=1", "not a path"),
        ("train_ds.batch_sise=1", r"^train_ds\.batch_sise: .*Did you mean 'batch_size'"),
        ("schedules.learning_rat=1", "Did you mean 'learning_rate'"),
        ("limits.lo=1", "Did you mean 'low'"),
        ("schedules.learning_rate=abc", r"schedules\.learning_rate: expected float or a function"),
        ("seed=1.5", "seed: expected int"),
        ("seed=true", "seed: expected int"),
        ("name=None", "name: expected str"),
        ("train_ds.format.header=maybe", "expected bool"),
        ("train_ds.mode=keep_ends", "Did you mean 'keep_end'"),
        ("model.color=BLU", "Did you mean 'BLUE'"),
        ("model.shape=[1,x]", r"model\.shape\[1\]: expected int"),
        ("model=3", "expected Model or None"),
        ("optimizer=adam", "optimizer: expected"),
        ("optimizer[2].x=1", "has 2 items"),
        ("optimizer.max_norm=1", r"Set --cfg.optimizer\[0\]\.max_norm"),
        ("optimizer[1].peak=1", r"Set schedules\.learning_rate\.peak instead"),
        ("folder.name=1", "folder is None"),
    ],
)
def test_mistake_is_named(assignment, message):
    with pytest.raises(ConfigError, match=message):
        config.override(example(), [assignment])


PATHS = [line.partition(" = ")[0] for line in config.describe(example())]
PIECES = [*"[](){},:'\"\\=.- ", "None", "true", "1", "1e400", "nan", "x", "é", "\0", "9" * 400, "[0]", "[-1]"]
noise = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
assignments = st.builds("{}{}={}".format, st.sampled_from(PATHS), st.just("") | noise, noise | st.text(max_size=5))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(assignments, min_size=1, max_size=2))
def test_any_flag_gives_a_config_error_or_a_config_that_can_be_saved(flags):
    try:
        cfg = config.override(example(), flags)
        config.check(cfg)
    except ConfigError as error:
        assert str(error)
        return
    data = json.loads(json.dumps(config.to_json(cfg), allow_nan=False))
    assert config.to_json(config.from_json(data)) == data


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(literals)
def test_python_literals_are_read_back(value):
    assert repr(built(f"model.anything={value!r}").model.anything) == repr(value)
