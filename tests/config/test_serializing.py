import json
import math
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from tests.config import toys as real
from tests.config.toys import example
from trainer import config
from trainer.errors import ConfigError

with config.imports():
    from tests.config import toys


def saved(cfg):
    return json.loads(json.dumps(config.to_json(cfg), allow_nan=False))


def holding(value):
    cfg = example()
    cfg.model.anything = value
    return cfg


def test_round_trip_keeps_values_references_and_sharing():
    values = [(1, [2]), {3: "a", "$b": None}, frozenset("xy"), -math.inf, pathlib.Path("p"), real.Color.BLUE, real.clip]
    cfg = holding(values)
    cfg.limits["double"] = 2 * cfg.ref.seed
    cfg.eval_ds = cfg.train_ds
    data = saved(cfg)
    assert data["train_ds"] == {"$call": "tests.config.toys.Data", "path": "a.jsonl"}
    run = config.build(config.override(config.from_json(data), ["seed=5"]))
    assert run.model.anything == values
    assert run.limits["double"] == 10
    assert run.eval_ds is run.train_ds


def test_opaque_or_missing_part_fails_only_if_built():
    data = saved(holding(np.arange(3)))
    data["eval_ds"]["$call"] = "gone_module.Data"
    cfg = config.from_json(data)
    assert config.to_json(cfg) == data
    assert config.build(cfg, "train_ds").path == "a.jsonl"
    with pytest.raises(ConfigError, match=r"model\.anything: only a description .*int64\[3\]"):
        config.build(cfg, "model")
    with pytest.raises(ConfigError, match=r"eval_ds: gone_module\.Data can't be imported"):
        config.build(cfg, "eval_ds")


def test_opaque_values_differ_by_content():
    def scale(factor):
        return lambda x: x * factor

    values = [np.zeros(3), np.ones(3), np.zeros((3, 1)), scale(1), scale(2), lambda x: x + 1, lambda x: x + 2]
    values += [np.array(["a"], object), np.array(["b"], object), range(2), range(3)]
    assert len({json.dumps(saved(holding(value))) for value in values}) == len(values)
    assert saved(holding(scale(1))) == saved(holding(scale(1)))


def test_json_is_the_same_in_every_process():
    code = (
        "import functools, json, threading, types, numpy as np\n"
        "from trainer import config\nfrom tests.config import toys\n"
        "cfg = toys.example()\n"
        "cfg.model.anything = [object(), set('abcdef'), lambda x: x in {'p', 'q', 'r'}, np.eye(2).T,"
        " threading.Lock(), functools.partial(toys.ramp, 1), types.SimpleNamespace(a=set('uvwxyz'))]\n"
        "print(json.dumps(config.to_json(cfg)))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert b"0x" not in first


def test_flatten_shows_changes_and_ignores_explicit_defaults():
    before = config.flatten(saved(example()))
    same = config.override(example(), ["seed=7", "train_ds.format.delimiter=,", "limits.low=1", "model.shape=[1]"])
    same.model.color = toys.Color.RED
    assert config.flatten(saved(same)) == before
    after = config.flatten(saved(config.override(example(), ["optimizer[0].max_norm=2", "train_ds.format.header=1"])))
    changes = {path: (before[path], value) for path, value in after.items() if value != before[path]}
    assert changes == {"optimizer[0].max_norm": (1.0, 2.0), "train_ds.format.header": (False, True)}


def test_describe_lists_set_and_unset_fields():
    assert {
        "seed = 7",
        "train_ds = tests.config.toys.Data(...)",
        "train_ds.format.delimiter = ','",
        "train_ds.seed = <the trainer's seed>",
        "eval_ds.batch_size = (cfg.ref.train_ds.batch_size * 2)",
        "optimizer[0].max_norm = 1.0",
    } <= set(config.describe(example()))


@pytest.mark.parametrize("data", [{}, [], {"$call": "a", "x": {"$tuple": 3}}])
def test_damaged_data(data):
    with pytest.raises(ConfigError, match="saved config"):
        config.from_json(data)
