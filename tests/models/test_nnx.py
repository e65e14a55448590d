"""NNX modules train as linen modules do."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import trainer
from tests.toy import ROOT, arrays, assert_close, column, fit_loss, logged, make_trainer
from trainer import __main__ as commands
from trainer import main
from trainer.errors import ConfigError
from trainer.models import Nnx

DATA = arrays(8)


class Calls(nnx.Variable):
    pass


class Net(nnx.Module):
    x: trainer.Key = "batch.x"

    def __init__(self, width: int, rate: float = 0.0, *, rngs):
        self.layers = nnx.List([nnx.Linear(3, width, use_bias=False, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)])
        self.head = self.layers[1]  # One module under two names.
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.adapter = nnx.LoRA(width, 2, width, rngs=rngs)  # Its parameters are of a subclass of `Param`.
        self.offset = rngs.normal((width,))
        self.tables = nnx.List([jnp.arange(width) / width, np.ones(width, np.float32)])
        self.calls = Calls(jnp.int32(0))

    def __call__(self, x, train=False):
        self.calls[...] += train
        hidden = self.dropout(jnp.tanh(self.norm(self.layers[0](x))) + self.offset + sum(self.tables))
        return {"y": self.head(hidden + self.adapter(hidden)), "hidden": hidden}


def make_step(model, **fields):
    return trainer.TrainStep(
        model=model, optimizer=optax.sgd(0.1), aux=trainer.Auxiliaries(losses={"fit": fit_loss()}), **fields
    )


def test_updates_match_a_plain_nnx_loop(tmp_path):
    ds, model = trainer.data.InMemory(data=DATA, batch_size=8), Nnx(Net, width=4)
    run = make_trainer(workdir=tmp_path, model=model, train_ds=ds, eval_ds=ds, num_train_steps=4)
    net = Net(4, rngs=nnx.Rngs(**run.rng_streams.keys("init")))
    optimizer = nnx.Optimizer(net, optax.adam(0.05), wrt=nnx.Param)

    def loss_of(net, train):
        return ((net(DATA["x"], train)["y"] - DATA["y"]) ** 2).mean()

    @nnx.jit
    def update(net, optimizer):
        loss, grads = nnx.value_and_grad(loss_of)(net, True)
        optimizer.update(net, grads)
        return loss

    net.train()
    losses = [update(net, optimizer) for _ in range(4)]
    net.eval()
    state, _ = run.train()
    assert_close(column(tmp_path, "losses/fit"), losses)
    assert_close(column(tmp_path, "losses/fit", "eval"), [loss_of(net, False)])
    trained = model.module(state.variables)
    assert_close(*(nnx.to_pure_dict(nnx.state(each, nnx.Not(nnx.RngState))) for each in (trained, net)))
    assert trained.calls[...] == 4 and set(state.collections) == {"batch_stats", "state"}


def test_dropout_differs_by_step_and_microbatch_and_is_off_in_evaluation():
    step = make_step(Nnx(Net, width=64, rate=0.5))
    state = step.init(DATA)

    @jax.jit(static_argnums=2)
    def dropped(at, microbatch, train=True):
        return step.forward(state.replace(step=at), DATA, train=train, microbatch=microbatch).preds["hidden"] == 0

    assert 0.4 < dropped(0, 0).mean() < 0.6 and not dropped(0, 0, False).any()
    assert (dropped(0, 0) != dropped(1, 0)).any() and (dropped(0, 0) != dropped(0, 1)).any()


def test_freezing_goes_by_attribute_path_and_precision_applies():
    model = Nnx(Net, width=4)
    step = make_step(model, freeze=["layers.0", "norm"], precision="bfloat16")
    state = jax.eval_shape(step.init, DATA)
    assert set(state.collections["frozen"]) == {"layers", "norm"} and set(state.params) == {"adapter", "head"}
    norm = make_step(Nnx(nnx.BatchNorm, num_features=3, momentum=0.999, x="batch.x"), precision="bfloat16")
    state = norm.init(DATA)
    context = norm.forward(state, DATA, train=True)
    assert state.params["scale"].dtype == jnp.float32 and context.preds.dtype == jnp.bfloat16
    # The statistics stay in float32, since bfloat16 would round this small step away.
    assert_close(context.collections["batch_stats"]["var"], 0.999 + 0.001 * DATA["x"].var(0), rtol=5e-5)


def test_keys_reach_sown_values_and_the_outputs_of_submodules():
    class Sowing(nnx.Module):
        def __init__(self, rngs):
            self.dense = nnx.Linear(3, 1, rngs=rngs)

        def __call__(self, batch):
            self.sow(nnx.Intermediate, "doubled", 2 * batch["x"])
            return {"y": self.dense(batch["x"])}

    keys = {"sown": "interms.doubled", "captured": "interms.dense.__call__", "output": "preds.y"}
    metrics = {name: trainer.metrics.Mean(values=key) for name, key in keys.items()}
    ds = trainer.data.InMemory(data=DATA, batch_size=8, microbatch_size=4)
    values = make_trainer(model=Nnx(Sowing), train_ds=ds, train_metrics=metrics, num_train_steps=1).train()[1].compute()
    assert_close([values["metrics/sown"], values["metrics/captured"]], [2 * DATA["x"].mean(), values["metrics/output"]])


def test_stacked_layers_stored_streams_an_rngs_argument_and_hooks():
    class Stacked(trainer.ModelHooks, nnx.Module):
        def __init__(self, rngs, x: trainer.Key = "batch.x"):
            @nnx.split_rngs(splits=2)
            @nnx.vmap
            def make(rngs):
                return nnx.Dropout(0.5, rngs=rngs)

            self.dropouts, self.rngs = make(rngs), rngs
            initializer = nnx.with_partitioning(nnx.initializers.ones, ("embed", "mlp"))
            self.dense = nnx.Linear(3, 1, kernel_init=initializer, rngs=rngs)

        def __call__(self, x, *, rngs, deterministic):
            masks = nnx.vmap(lambda dropout: dropout(jnp.ones(64)))(self.dropouts)
            return {
                "y": self.dense(x),
                "masks": masks,
                "draws": (self.rngs.normal(), rngs.normal()),
                "off": deterministic,
            }

        def is_frozen(self, path):
            return path == "dense.bias"

    step = make_step(Nnx(Stacked))
    state = step.init(DATA)
    forward = jax.jit(lambda at: step.forward(state.replace(step=at), DATA, train=True).preds)
    first, second = forward(0), forward(1)
    assert (first["masks"][0] != first["masks"][1]).any() and not first["off"]
    assert len({float(draw) for draw in (*first["draws"], *second["draws"])}) == 4
    assert set(state.params["dense"]) == {"kernel"}


class Mode(nnx.Module):
    def __init__(self, rngs):
        self.dropout, self.scale = nnx.Dropout(0.5, deterministic=True, rngs=rngs), nnx.Param(jnp.ones(()))

    def __call__(self, batch, train=False):
        return {"y": batch["y"] * self.scale, "told": train, "drops": not self.dropout.deterministic}


class AroundBridge(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return nnx.bridge.ToLinen(Mode)(batch)


@pytest.mark.parametrize("model", [nnx.bridge.ToLinen(Mode), AroundBridge(), Nnx(Mode)])
def test_the_mode_reaches_both_the_attributes_and_the_argument(model):
    step = make_step(model)
    state = step.init(DATA)
    for train in (True, False):
        preds = step.forward(state, DATA, train=train).preds
        assert preds["told"] is train and preds["drops"] is train


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net, r"Write trainer.models.Nnx\(Net, ...\)"),
        (lambda: Mode(nnx.Rngs(0)), r"Write trainer.models.Nnx\(Mode, ...\)"),
        (lambda: AroundBridge, "is a class. Call it"),
        (lambda: Nnx(Mode(nnx.Rngs(0))), "needs a subclass of nnx.Module.*got a Mode object"),
        (lambda: Nnx(Net, widht=3), "Net has no argument 'widht'. Did you mean 'width'"),
        (lambda: Nnx(Net), "Net needs the argument 'width'"),
        (lambda: Nnx(Net, width=3, rngs=0), "takes no rngs"),
        (lambda: Nnx(Net, width=3, x="batch.z"), "model.x: key 'batch.z'"),
    ],
)
def test_mistakes_get_a_short_error(make, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(model=make()).check()


@pytest.mark.end_to_end
def test_from_a_config_with_overrides_it_resumes_exactly_and_opens_again(tmp_path, capsys):
    file = ROOT / "tests/nnx_config.py"
    flags = [f"--cfg={file}", "--cfg.model.width=6", "--cfg.model.rate=0.25", "--cfg.num_train_steps=4"]
    assert main.main([*flags, f"--cfg.workdir={tmp_path}/whole"]) == 0
    for _ in range(2):
        assert main.main([*flags, f"--cfg.workdir={tmp_path}/parts", "--cfg.stop_after_steps=2"]) == 0
    assert logged(tmp_path / "parts", None) == logged(tmp_path / "whole", None)
    saved = json.loads((tmp_path / "whole/config.json").read_text())["config"]
    assert trainer.config.build(trainer.config.from_json(saved)).model.args == {"width": 6, "rate": 0.25}
    assert commands.main(["eval", str(tmp_path / "whole")]) == 0
    assert main.main([*flags, f"--cfg.workdir={tmp_path}/parts", "--cfg.model.rate=0.5"]) == 2
    assert "model.rate: 0.25 -> 0.5" in capsys.readouterr().err
