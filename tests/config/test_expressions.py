"""Overrides that make new nodes."""

import json
import os
import sys

import jax
import jax.numpy as jnp
import pytest

from tests.config.toys import Color, Format, example
from trainer import config
from trainer.config.loading import load_sweep
from trainer.core.keys import lookup
from trainer.errors import ConfigError

TOYS = "tests.config.toys"


def built(*overrides):
    return config.build(config.override(example(), overrides))


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        (f"optimizer={TOYS}.clip(-2)", ("clip", -2)),
        (
            f"optimizer={TOYS}.pipe({TOYS}.clip(max_norm=1e-3), [None], {{'a': (1,)}})",
            (("clip", 1e-3), [None], {"a": (1,)}),
        ),
        (f"optimizer={TOYS}.pipe(cfg.ref.seed * 2 - 1, cfg.ref.limits['low'], 1 / 4)", (13, 1, 0.25)),
        (
            f"optimizer={TOYS}.pipe(jax.numpy.bfloat16, jax.nn.relu, {TOYS}.Color.RED)",
            (jnp.bfloat16, jax.nn.relu, Color.RED),
        ),
        (f"optimizer={TOYS}.ramp(4.0)(5)", 2.0),
        (f"optimizer=[{TOYS}.clip(1), {TOYS}.clip(2)]", [("clip", 1), ("clip", 2)]),
        ("schedules.learning_rate=jax.nn.relu", jax.nn.relu),
        ("model.width=cfg.ref.seed", 7),
        (f"model.format={TOYS}.Format(delimiter=';')", Format(delimiter=";")),
        ("model.format=notes(1)", "notes(1)"),
        ("model.anything=f(x)", "f(x)"),
        ("model.anything='optax.sgd(1)'", "optax.sgd(1)"),
        ("name=optax.sgd(0.1)", "optax.sgd(0.1)"),
        ("name=cfg.ref.seed", "cfg.ref.seed"),
        ("train_ds.path=[optax.sgd(1), b]", ["optax.sgd(1)", "b"]),
        ("train_ds.columns.prompt=optax.sgd(1)", "optax.sgd(1)"),
    ],
)
def test_text_is_a_call_only_where_the_field_takes_objects(assignment, expected):
    assert lookup(built(assignment), assignment.partition("=")[0]) == expected


def test_a_new_node_is_overridden_checked_and_saved_like_any_other():
    cfg = config.override(example(), ["optimizer=optax.sgd(cfg.ref.schedules.learning_rate)", "optimizer.momentum=0.9"])
    saved = json.loads(json.dumps(config.to_json(cfg)))
    assert saved["optimizer"] == {
        "$call": "optax.sgd",
        "learning_rate": {"$ref": "schedules.learning_rate"},
        "momentum": 0.9,
    }
    assert callable(config.build(config.from_json(saved), "optimizer").update)
    assert built("schedules.extra=optax.constant_schedule(3)").schedules["extra"](0) == 3


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer=optax.sgdd(1)", r"^optimizer: optax\.sgdd: .*Did you mean 'sgd'"),
        ("optimizer=trainer.optim.moun(1)", "Did you mean 'muon'"),
        ("optimizer=optax.sgd(1, momentun=0.9)", r"optimizer\.momentun: .*Did you mean 'momentum'"),
        ("optimizer=optax.sgd()", r"optimizer\.learning_rate: optax\.sgd needs"),
        ("optimizer=optax.sgd('fast')", r"optimizer\.learning_rate: expected"),
        ("optimizer=optax.sgd(1, nesterov=true)", "true is not known"),
        ("optimizer=sgd(1)", "with its module"),
        ("optimizer=optax.sgd(1", "never closed"),
        ("optimizer=optax.sgd(1, momentum=1, momentum=2)", "twice|repeated"),
        (f"model={TOYS}.Format()", "model: expected Model or None"),
        ("schedules.learning_rat=optax.constant_schedule(1)", "Did you mean 'learning_rate'"),
    ],
)
def test_a_mistake_in_a_call_is_named(assignment, message):
    with pytest.raises(ConfigError, match=message):
        config.check(config.override(example(), [assignment]))


@pytest.mark.parametrize(
    "text",
    [
        "os.mkdir('made')",
        "optax.sgd(os.mkdir('made'))",
        "open('made', 'w')",
        "__import__('os').mkdir('made')",
        "optax.sgd.__globals__['os']()",
        "optax._src.alias.sgd(1)",
        "trainer.config.load('made.py')",
        "trainer.system.files.absolute('made')",
        "jax.numpy.save('made', 1)",
        "flax.serialization.to_bytes(1)",
        f"{TOYS}.pathlib.Path('made')",
        f"{TOYS}.config.load('made.py')",
        f"{TOYS}.made.clear()",
        "optax.sgd(lambda step: 1)",
        "optax.sgd(*[1])",
        "optax.sgd(**{'learning_rate': 1})",
        "optax.sgd([x for x in 'ab'])",
        "optax.sgd(f'{1}')",
        "optax.sgd(9**9)",
        "optax.sgd(1).init(1)",
        "optax.sgd(cfg.ref.model.__class__)",
        "this.main()",
    ],
)
def test_a_flag_names_nothing_outside_the_allowed_packages_and_runs_no_code(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"^optimizer: .*(not allowed|a flag may hold|not known|no public)"):
        built(f"optimizer={text}")
    assert not os.listdir() and "this" not in sys.modules


def test_a_flag_names_the_users_own_code_and_classes_that_implement_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own_losses.py").write_text("def gap(pairs): return -pairs.margin")
    (tmp_path / "own_broken.py").write_text("1 / 0")
    flags = ["train_losses.dpo.loss_type=own_losses.gap", "writers=[trainer.writers.TensorBoard()]"]
    cfg = config.override(config.load("dpo"), flags)
    assert config.build(cfg, "train_losses.dpo").loss_type.__name__ == "gap"
    assert isinstance(cfg.writers[0], config.Node) and "own_losses" in config.user_modules(cfg)
    with pytest.raises(ConfigError, match=r"importing own_broken\.make failed: ZeroDivisionError"):
        config.override(cfg, ["optimizer=own_broken.make()"])


def test_a_schedule_that_the_new_optimizer_does_not_use_is_not_logged(capsys):
    assert list(built("optimizer=optax.sgd(0.1)", "optimizer.learning_rate=cfg.ref.schedules.learning_rate").schedules)
    assert not capsys.readouterr().out
    assert built("optimizer=optax.sgd(0.1)").schedules == {}
    assert "Nothing uses schedules.learning_rate after the overrides, so it is left out" in capsys.readouterr().out
    assert not built("optimizer[1]=0.1").schedules and "left out" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"schedules\.learning_rate would have no effect"):
        built("schedules.learning_rate=0.5", "optimizer[1]=0.1")


def test_a_sweep_function_may_return_recorded_calls(tmp_path):
    (tmp_path / "calls.py").write_text(
        "from trainer import config\nwith config.imports():\n    import optax\n"
        "def sweep():\n    return {'optimizer': [optax.chain(optax.clip(1.0), optax.sgd(0.5, nesterov=True))]}"
    )
    (text,) = load_sweep(str(tmp_path / "calls.py"))["optimizer"]
    assert config.override(example(), [f"optimizer={text}"]).optimizer[1].learning_rate == 0.5
