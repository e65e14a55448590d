"""8-bit AdamW, against optax's AdamW on the same gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import trainer
from tests.on_devices import on_devices, train_on_devices
from tests.toy import ROOT, assert_close, assert_same, column, logged, tiny_dpo, train_config
from trainer import optim
from trainer.config.names import public_name
from trainer.errors import ConfigError
from trainer.planning import program
from trainer.train.updates import hold_others

SHAPE = (64, 64)


def updates_of(optimizer, gradients):
    """The updates of a parameter that stays at 1, for gradients that are stacked along the first axis."""
    params = jnp.ones(gradients.shape[1:])

    def step(state, grads):
        return optimizer.update(grads, state, params)[::-1]

    return np.asarray(jax.lax.scan(step, optimizer.init(params), gradients.astype(np.float32))[1])


def both_updates(gradients, **arguments):
    ours, theirs = optim.adamw_8bit(1.0, **arguments), optax.adamw(1.0, **{"weight_decay": 0, **arguments})
    return updates_of(ours, gradients), updates_of(theirs, gradients)


def error(ours, theirs, axis=None):
    return np.sqrt(np.sum((ours - theirs) ** 2, axis) / np.sum(theirs**2, axis))


@pytest.mark.parametrize("arguments", [{"eps": 1e-12}, {"b1": 0.5, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.1}])
def test_rows_and_columns_of_any_size_get_the_updates_of_adamw(arguments):
    sizes = np.geomspace(1, 1e-4, 64)[:, None] * np.geomspace(1e-3, 1, 64)
    ours, theirs = both_updates(np.random.default_rng(0).normal(0.2, 1, (200, *SHAPE)) * sizes, **arguments)
    assert_close(ours[0], theirs[0], rtol=1e-4)  # Nothing has been rounded yet.
    assert 0 < error(ours, theirs) < 0.1
    # Where the smallest row meets the smallest column, a second moment has only about four codes left below it.
    assert error(ours, theirs, axis=(0, 1)).max() < 0.25 and error(ours, theirs, axis=(0, 2)).max() < 0.25


@pytest.mark.slow
def test_a_slow_second_moment_follows_gradients_that_shrink_or_grow():
    # The diagonal keeps every scale where it is, so only the codes can follow. Each step moves them by under a tenth.
    diagonal, factors = np.eye(64, dtype=bool), np.repeat(np.float32([0.1, 1.5]), 32)
    sizes = np.where(np.arange(4000)[:, None, None] < 1500, 1, factors)
    ours, theirs = both_updates(np.where(diagonal, 4, sizes))
    for factor in set(factors):
        chosen = ~diagonal & (factors == factor)
        # A moment that falls by a factor of e overshoots by half a code, which is 1.3% of the update. This one falls
        # by e to the power of 2.4. With rounding to the nearest code, it would not fall at all.
        assert ours[-1][chosen].mean() == pytest.approx(theirs[-1][chosen].mean(), rel=0.04 if factor < 1 else 0.01)


def test_the_rounding_has_no_bias():
    ours, theirs = both_updates(np.random.default_rng(0).normal(0.2, 1, (400, *SHAPE)))
    assert np.sum(ours * theirs) / np.sum(theirs**2) == pytest.approx(1, abs=0.005)
    assert error(ours.sum(0), theirs.sum(0)) < 0.6 * error(ours, theirs)  # Over time, the errors partly cancel.


def test_a_tiny_second_moment_does_not_round_to_zero():
    ours, theirs = both_updates(np.where(np.eye(64), 1, np.full((100, *SHAPE), 1e-7)), eps=1e-12)
    assert (ours < 0).all() and np.abs(ours).max() < 1.2 * np.abs(theirs).max()


def test_weights_without_a_gradient_stay_and_a_spike_leaves_the_others_alone():
    gradients = np.random.default_rng(0).normal(size=(60, *SHAPE))
    gradients[:, 5], gradients[20, 9, 9] = 0, 1e8
    ours, theirs = both_updates(gradients)
    assert not ours[:, 5].any() and error(ours[21:, 9], theirs[21:, 9]) < 0.15


def test_small_parameters_are_exact_and_patterns_groups_and_turns_apply():
    params = {
        "a": {"kernel": jnp.ones(SHAPE), "bias": jnp.ones(5000)},
        "body": jnp.ones((2, *SHAPE)),
        "cold": jnp.ones(3),
    }
    fields = {"rate_factors": {"body": 2}, "weight_decay": {"*": 0.1, "*.bias": 0}}
    ours, theirs = (
        optim.partition({"*": make(0.1, **fields), "cold": None}) for make in (optim.adamw_8bit, optim.adamw)
    )
    (first, state), (expected, their_state) = (
        jax.jit(o.update)(params, o.init(params), params) for o in (ours, theirs)
    )
    assert_close(first, expected, rtol=1e-4)
    grads = jax.tree.map(lambda x: -0.3 * x, params) | {"body": jnp.zeros((2, *SHAPE))}
    second, new = jax.jit(ours.update)(grads, state, params)
    assert_close(second["a"]["bias"], jax.jit(theirs.update)(grads, their_state, params)[0]["a"]["bias"])

    def of_body(state):
        return [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 3]

    held = jax.jit(lambda: hold_others({"a.kernel", "a.bias"}, grads, second, new, state))()[1]
    assert len(of_body(state)) == 4 and all(
        (a != b).any() for a, b in zip(of_body(new)[2:], of_body(state)[2:], strict=True)
    )
    assert_same(of_body(held), of_body(state))


@pytest.mark.parametrize(("b1", "b2"), [(0.99, 0.95), (0.9, 1.0), (-0.1, 0.9)])
def test_decays_that_put_no_limit_on_the_update_are_refused(b1, b2):
    with pytest.raises(ConfigError, match=f"not b1={b1} and b2={b2}"):
        optim.adamw_8bit(0.1, b1=b1, b2=b2)


def test_saved_configs_name_the_package_and_not_its_files():
    for name in optim.__all__:
        assert public_name(getattr(optim, name)) == f"trainer.optim.{name}"


def test_from_a_flag_it_learns_and_resumes_bit_for_bit(tmp_path):
    toy, fields = ROOT / "tests/toy_config.py", ["model.width=2048", "optimizer=trainer.optim.adamw_8bit(1e-3)"]
    _, whole = train_config(toy, tmp_path / "whole", *fields)
    train_config(toy, tmp_path / "parts", *fields, "stop_after_steps=4")
    assert_same(train_config(toy, tmp_path / "parts", *fields)[1], whole)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert any(leaf.dtype == np.int8 and leaf.any() for leaf in jax.tree.leaves(whole.opt_state))
    assert column(tmp_path / "whole", "losses/fit")[-1] < column(tmp_path / "whole", "losses/fit")[0] / 2


def test_on_a_mesh_only_scales_move_and_the_state_is_that_of_one_device():
    on_devices(6, compare_a_mesh_with_one_device)


def compare_a_mesh_with_one_device():
    sharding = trainer.ShardingStrategy(fsdp=3, tp=2, rules=[("by_rule", PartitionSpec("tp", "fsdp"))])
    random, optimizer = np.random.default_rng(0), optim.adamw_8bit(0.1)
    shapes = {"by_rule": (2, 200, 300), "by_size": (150, 330)}
    grads = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    alone = jax.jit(optimizer.init)(grads)
    placed, state = jax.device_put((grads, alone), sharding.of_state((grads, alone)))
    on_mesh = (
        jax.jit(lambda *inputs: sharding.constrain_state(optimizer.update(*inputs))).lower(placed, state).compile()
    )
    for _ in range(3):
        state, alone = on_mesh(placed, state)[1], jax.jit(optimizer.update)(grads, alone)[1]
    moments = state[0].inner_states["8bit"].inner_state
    assert all(codes[name].sharding == placed[name].sharding for codes in (moments.mu, moments.nu) for name in shapes)
    moved = [each.whole_bytes for op, _ in program.walk(program.read(on_mesh.as_text())) for each in op.collectives]
    assert 0 < max(moved) <= 4 * 2 * 300
    for ours, theirs in zip(*map(jax.tree.leaves, jax.device_get((state, alone))), strict=True):
        assert np.isclose(ours, theirs).mean() > 0.999


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_decoder_has_the_same_losses_with_its_state_split_over_devices(tiny_model, tmp_path):
    fields = [*tiny_dpo(tiny_model, tmp_path), "optimizer=trainer.optim.adamw_8bit(1e-3)", "num_train_steps=4"]
    train_config("dpo", tmp_path / "one", *fields)
    layout = ["sharding.fsdp=2", "sharding.tp=2", "sharding.min_size_to_shard=64"]
    share = train_on_devices(4, "dpo", tmp_path / "four", *fields, *layout)
    assert_close(*(column(tmp_path / name, "losses/total") for name in ("four", "one")), rtol=1e-4)
    assert share < 0.3
