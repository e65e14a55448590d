"""Optimizers by parameter pattern, against optax's own on the same numbers."""

import jax
import numpy as np
import optax
import pytest

import trainer
from tests.on_devices import train_on_devices
from tests.tiny_bert import tiny_bert
from tests.toy import (
    ROOT,
    as_flags,
    assert_close,
    assert_same,
    column,
    logged,
    make_trainer,
    tiny_dpo,
    train_config,
)
from trainer import optim
from trainer.core import trees
from trainer.errors import ConfigError
from trainer.main import main

TOY = ROOT / "tests/toy_config.py"


def random_tree(shapes, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def trained(optimizer, params, gradients):
    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for grads in gradients:
        params, state = step(params, state, grads)
    return params


def ours_and_inputs(optimizer, shapes):
    params, *gradients = (random_tree(shapes, seed) for seed in range(4))
    ours = trained(optimizer, trees.unflatten(params), map(trees.unflatten, gradients))
    return trees.flatten(ours), params, gradients


def test_each_parameter_gets_the_rate_and_decay_of_its_longest_pattern():
    expected = {"body.kernel": (1, 0.1), "body.bias": (1, 0), "head.kernel": (10, 0.1), "head.bias": (2, 0)}
    schedule = optax.linear_schedule(0.01, 0.002, 3)
    optimizer = optim.adamw(schedule, rate_factors={"head.bias": 2, "head": 10}, weight_decay={"*": 0.1, "*.bias": 0})
    ours, params, gradients = ours_and_inputs(optimizer, dict.fromkeys(expected, (3,)))
    for name, (factor, decay) in expected.items():
        theirs = optax.adamw(optax.linear_schedule(0.01 * factor, 0.002 * factor, 3), weight_decay=decay)
        assert_close(ours[name], trained(theirs, params[name], [grads[name] for grads in gradients]))


def test_muon_treats_each_layer_and_expert_as_a_matrix_of_its_own():
    matrices = {"layers.up.weight": (2, 6, 4), "layers.experts.w2": (2, 2, 4, 6), "dense.kernel": (4, 6)}
    others = dict.fromkeys(
        ["layers.norm.weight", "layers.up.bias", "head.kernel", "tokens.embedding", "out.kernel"], (2, 6)
    )
    ours, params, gradients = ours_and_inputs(optim.muon(0.02, adamw_for=["out"], weight_decay=0.1), matrices | others)

    def unstacked(tree):
        return {name: list(tree[name].reshape(-1, *shape[-2:])) for name, shape in matrices.items()}

    def rest(tree):
        return {name: tree[name] for name in others}

    muon = optax.contrib.muon(0.02, weight_decay=0.1, consistent_rms=0.2)
    assert_close(unstacked(ours), trained(muon, unstacked(params), map(unstacked, gradients)))
    assert_close(rest(ours), trained(optax.adamw(0.02, weight_decay=0.1), rest(params), map(rest, gradients)))


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("moe_lm", ["model.width=32", "model.depth=2"], "k_proj o_proj q_proj v_proj w1 w2 w3"),
        ("classify", [], "attention_output down key pooler query up value"),
        ("classify", ["model.lora_rank=2"], "lora_A lora_B pooler"),
    ],
)
def test_muon_takes_the_hidden_matrices_of_the_shipped_models(name, fields, expected, tmp_path):
    source = [f"model.pretrained={tiny_bert(tmp_path)}"] if name == "classify" else []
    cfg = trainer.config.override(trainer.config.load(name), [*source, *fields, "optimizer=trainer.optim.muon(1e-3)"])
    state = trainer.config.build(cfg)._plan.state_shapes
    paths = trees.named_leaves(state.opt_state[0].inner_states["muon"].inner_state[0].mu)
    assert sorted({path.removesuffix(".weight").rpartition(".")[2] for path in paths}) == expected.split()


def test_classify_moves_only_its_output_layer_twenty_times_as_fast(tmp_path):
    fields = [f"model.pretrained={tiny_bert(tmp_path)}", "schedules.learning_rate=1e-3"]
    optimizer = trainer.config.build(trainer.config.override(trainer.config.load("classify"), fields), "optimizer")
    ones = {name: {"bias": np.ones(1, np.float32)} for name in ("base", "classifier", "pooler")}
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones)
    np.testing.assert_allclose(jax.tree.leaves(updates), [[-1e-3], [-2e-2], [-1e-3]], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.adamw(0.1, rate_factors={"haed": 2}), "rate_factors: 'haed' matches no .* Did you mean 'head'"),
        (lambda: optim.adamw(0.1, weight_decay={"bias": 0}), r"weight_decay: 'bias' matches no .* mean '\*\.bias'"),
        (lambda: optim.adamw(0.1, weight_decay={"head": 0, "*ias": 1}), "equally long and both match head.bias"),
        (lambda: optim.adamw(0.1, weight_decay={"head": 0, "head.*": 1}), "longer patterns take every parameter"),
        (lambda: optim.adamw(0.1, weight_decay=-1), "at least 0"),
        (lambda: optim.muon(0.1, adamw_for=["tail"]), "adamw_for: 'tail' matches no"),
        (lambda: optim.muon(0.1, adamw_for=["body"]), "Muon has nothing to do"),
        (lambda: optim.partition({"head": optax.sgd(1)}), "body.bias is in none of the groups"),
        (lambda: optim.partition({"*": None}), "nothing to train"),
        (lambda: optax.constant_schedule(0.1), "optimizer must be an optax transformation"),
    ],
)
def test_a_mistake_is_reported_by_the_check(make, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(optimizer=make()).check()


def test_groups_from_a_flag_stay_frozen_and_resume_bit_for_bit(tmp_path, capsys):
    groups = "{'*.kernel': trainer.optim.muon(0.05), 'head.bias': optax.sgd(0.1, momentum=0.9), '*': None}"
    flag = f"optimizer=trainer.optim.partition({groups})"
    built, whole = train_config(TOY, tmp_path / "whole", flag)
    assert_same(whole.params["body"]["bias"], built.init_state().params["body"]["bias"])
    assert column(tmp_path / "whole", "losses/fit")[-1] < column(tmp_path / "whole", "losses/fit")[0] / 2
    flags = [f"--cfg={TOY}", *as_flags([flag, f"workdir={tmp_path / 'parts'}"])]
    assert main([*flags, "--cfg.stop_after_steps=4"]) == main(flags) == 0
    assert "Resuming at step 4" in capsys.readouterr().out and logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert main([*flags, "--cfg.optimizer=optax.sgd(0.1)"]) == 2 and "optax.sgd(...)" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.end_to_end
def test_muon_gives_the_same_losses_with_its_state_split_over_devices(tiny_model, tmp_path):
    muon = "optimizer=trainer.optim.muon(1e-2, weight_decay={'*': 0.1, '*norm': 0})"
    fields = [*tiny_dpo(tiny_model, tmp_path), muon, "num_train_steps=3", "sharding.min_size_to_shard=64"]
    train_config("dpo", tmp_path / "one", *fields)
    layout = ["sharding.fsdp=2", "sharding.tp=2"]
    share = train_on_devices(4, "dpo", tmp_path / "four", *fields, *layout)
    assert_close(*(column(tmp_path / name, "losses/total") for name in ("four", "one")), rtol=1e-4)
    assert share < 0.3
