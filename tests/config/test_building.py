import dataclasses
import inspect
import subprocess
import sys

import flax.linen as real_nn
import jax.numpy as real_jnp
import optax as real_optax
import pytest

from tests.config.toys import example, made
from trainer import config
from trainer.config.annotations import field_type, mismatch
from trainer.config.constructors import REQUIRED, Constructor
from trainer.core.keys import Key
from trainer.errors import ConfigError, DataError

with config.imports():
    import flax.linen as nn
    import jax.numpy as jnp
    import optax

    from tests.config import toys


class Mlp(real_nn.Module):
    inputs: Key
    sizes: tuple[int, ...] = (4,)
    dtype: real_jnp.dtype = real_jnp.float32
    head: real_nn.Module | None = None
    tx: real_optax.GradientTransformation | None = None
    exotic: "OnlyForTypeCheckers" = None  # noqa: F821


def recorded(cls, **fields):
    return config.Node(Constructor(function=cls, name=cls.__name__), fields)


def test_package_does_not_import_jax():
    code = "import sys, trainer.config; assert 'jax' not in sys.modules"
    stub = "import sys, types; m = sys.modules['trainer'] = types.ModuleType('trainer'); m.__path__ = ['trainer']; "
    subprocess.run([sys.executable, "-c", stub + code], check=True)


def test_check_constructs_nothing():
    made.clear()
    config.check(example())
    assert not made


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("train_ds", toys.Data(batch_sise=1), r"^train_ds\.batch_sise: .*Did you mean 'batch_size'"),
        ("model", toys.Model(), r"^model\.width: .* not set"),
        ("seed", True, "seed: expected int, got the bool True"),
        ("seed", 1.0, "seed: expected int"),
        ("seed", None, "seed: expected int, got None"),
        ("model", toys.Format(), "model: expected Model or None, got a tests.config.toys.Format"),
        ("model", toys.Model, "Model itself"),
        ("model", toys.Model(width=1, inputs=3), r"model\.inputs: expected str or None"),
        ("model", toys.Model(width=1, values="x"), r"model\.values: expected float or None"),
        ("train_ds", toys.Data(mode="keep_stat"), "Did you mean 'keep_start'"),
        ("train_ds", toys.Data(path=["a", 1]), r"train_ds\.path\[1\]: expected str"),
        ("limits", {1: 1}, "limits: expected keys of type str"),
        ("seed", example().ref.name, "seed: expected int, got the str 'run'"),
        ("optimizer", optax.adamw(learning_rate="abc"), r"optimizer\.learning_rate: expected"),
        ("optimizer", optax.adamw(0.1, b1="abc"), r"optimizer\.b1: expected"),
        ("optimizer", optax.chain(optax.adamw(0.1, weight_decy=0)), r"optimizer\[0\]\.weight_decy.*'weight_decay'"),
        ("optimizer", nn.Dense(), r"optimizer\.features"),
        ("optimizer", recorded(Mlp, inputs="x", head=toys.Format()), r"optimizer\.head: expected Module"),
        ("optimizer", recorded(Mlp, inputs="x", tx=0.1), r"optimizer\.tx: expected"),
    ],
)
def test_check_names_the_mistake(field, value, message):
    cfg = example()
    cfg[field] = value
    with pytest.raises(ConfigError, match=message):
        config.check(cfg)


def test_optax_and_flax_are_built():
    cfg = recorded(Mlp, inputs="batch.x", dtype=jnp.bfloat16, head=nn.Dense(3, dtype="float32", name="out"), exotic=1)
    rate = optax.warmup_cosine_decay_schedule(0, 1, 0.1 * cfg.ref.head.features, 10)
    inner = optax.chain(optax.clip_by_global_norm(1), optax.inject_hyperparams(optax.sgd)(learning_rate=0.1))
    cfg.tx = optax.MultiSteps(optax.chain(inner, optax.scale_by_schedule(rate)), 1)
    config.override(cfg, ["sizes=[2,3]", "head.use_bias=false", "tx.opt[0][0].max_norm=2"])
    for version in (cfg, config.from_json({**config.to_json(cfg), "$call": f"{__name__}.Mlp"})):
        mlp = config.build(version)
        assert (mlp.sizes, mlp.dtype, mlp.head.features, mlp.head.use_bias) == ((2, 3), real_jnp.bfloat16, 3, False)
        assert isinstance(mlp.tx, real_optax.MultiSteps)
    assert not [line for line in config.describe(cfg) if "parent" in line]


def test_no_default_of_optax_or_flax_is_a_false_error():
    checked = 0
    for library in (real_optax, real_optax.contrib, real_nn):
        for name, function in vars(library).items():
            if inspect.isfunction(function) or (isinstance(function, type) and dataclasses.is_dataclass(function)):
                constructor = Constructor(function=function, name=name)
                for field in constructor.parameters:
                    if (default := constructor.default(field)) is not REQUIRED:
                        assert mismatch(default, field_type(constructor, field), (name, field)) is None
                        checked += 1
    assert checked > 500


@pytest.mark.parametrize(
    ("flag", "error", "message"),
    [
        ("eval_ds.batch_size=0", ConfigError, "eval_ds: batch_size must be positive"),
        ("train_ds.path=missing", DataError, "train_ds: no such file"),
    ],
)
def test_constructor_errors_get_the_path(flag, error, message):
    with pytest.raises(error, match=f"^{message}$"):
        config.build(config.override(example(), [flag]))
