"""Microbatching changes memory and speed, and nothing else."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import trainer
from tests.toy import Mlp, arrays, assert_close, fit_loss, make_trainer
from trainer.core.microbatches import Microbatches, Stack
from trainer.errors import ConfigError
from trainer.train.accumulate import accumulate


class Scale(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return {"y": self.param("scale", nn.initializers.ones, ()) * batch["x"]}


class Median(trainer.metrics.Collected):
    def compute(self):
        values = jnp.sort(jnp.where(self.mask, self.columns["values"], jnp.inf))
        return values[self.mask.sum() // 2]


class Variance(trainer.metrics.Sums):
    def compute(self):
        return self.sums["squares"] / self.sums["count"] - (self.sums["total"] / self.sums["count"]) ** 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class VarianceLoss(trainer.losses.Loss):
    values: trainer.Key = "preds.y"

    def get_state(self, values):
        return Variance({"count": jnp.float32(values.size), "total": values.sum(), "squares": (values**2).sum()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class MedianLoss(trainer.losses.Loss):
    values: trainer.Key = "preds.y"

    def get_state(self, values):
        return Median.of(jnp.ones(values.shape), values=values)


class Spread(trainer.metrics.Collected):
    """The mean distance between two rows, each with its weight."""

    room: int = struct.field(pytree_node=False, default=7)

    def most_rows(self):
        return self.room

    def compute(self):
        values, weights = self.columns["values"], self.columns["weights"] * self.mask
        return (jnp.sqrt((values - values.T) ** 2 + 1) * weights * weights[:, None]).sum() / self.mask.sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpreadLoss(trainer.losses.Loss):
    values: trainer.Key = "preds.y"
    weights: trainer.Key = "batch.weights"
    room: int = 7

    def get_state(self, values, weights):
        return Spread.of(weights, values=values, weights=weights).replace(room=self.room)


def one_update(data, microbatch_size, **changes):
    ds = trainer.data.InMemory(data=data, batch_size=len(data["x"]), shuffle=False, microbatch_size=microbatch_size)
    step = make_trainer(train_ds=ds, **changes).trainstep
    return step, step.init(ds.element_spec), next(iter(ds))


@pytest.mark.parametrize("microbatch_size", [None, 1])
def test_rows_of_1_and_9_targets_weigh_by_their_counts(microbatch_size):
    data = {"x": np.ones((2, 9), np.float32), "y": np.zeros((2, 9), np.float32), "mask": np.ones((2, 9), bool)}
    data["x"][0, 0], data["mask"][0, 1:] = 2, False
    losses = {"fit": fit_loss(mask="batch.mask")}
    step, state, batch = one_update(data, microbatch_size, model=Scale(), train_losses=losses)
    context = jax.jit(step.compute_gradients)(state, batch)
    assert_close([context.loss_total, context.grads["scale"]], [1.3, 2.6])


def test_coupled_and_ordinary_losses_together_give_the_gradient_of_the_whole_batch():
    data = arrays(7)
    losses = {"fit": fit_loss(weight=0.5), "variance": VarianceLoss(), "median": MedianLoss(weight=3.0)}
    step, state, batch = one_update(data, 2, train_losses=losses)

    def by_hand(params):
        y = Mlp().apply({"params": params}, data["x"], train=False)["y"]
        return 0.5 * ((y - data["y"]) ** 2).mean() + y.var() + 3 * jnp.median(y)

    context = jax.jit(step.compute_gradients)(state, batch)
    assert_close((context.loss_total, context.grads), jax.jit(jax.value_and_grad(by_hand))(state.params))
    assert context.preds["y"].shape == (2, 1)


def test_rows_that_are_collected_once_give_the_gradient_of_the_whole_batch_beside_other_losses():
    data = arrays(9) | {"weights": np.array([1, 0, 2, 3, 0, 0, 1, 2, 1], np.int32)}
    losses = {"fit": fit_loss(weight=0.5), "variance": VarianceLoss(), "spread": SpreadLoss(weight=3.0)}
    contexts = []
    for microbatch_size in (None, 2):
        step, state, batch = one_update(data, microbatch_size, train_losses=losses)
        contexts.append(jax.jit(step.compute_gradients)(state, batch))
    whole, split = contexts
    assert_close((split.loss_total, split.grads), (whole.loss_total, whole.grads))
    assert split.loss_states["spread"].mask.tolist() == [True] * 6 + [False]


def test_more_rows_than_a_state_has_room_for_make_the_loss_nan():
    data = arrays(4) | {"weights": np.ones(4, np.int32)}
    step, state, batch = one_update(data, 2, train_losses={"spread": SpreadLoss(room=3)})
    assert np.isnan(jax.jit(step.compute_gradients)(state, batch).loss_total)


def test_any_counts_of_any_shapes_compile_once_and_count_each_row_once():
    data, traces = arrays(12), []
    step, state, _ = one_update(data, None, train_losses={"fit": fit_loss(), "variance": VarianceLoss()})

    @jax.jit
    def gradients(batch):
        traces.append(None)
        return step.compute_gradients(state, batch).grads

    def rows(start, end):
        return {name: column[start:end] for name, column in data.items()}

    whole = jax.jit(step.compute_gradients)(state, data).grads
    for twos, threes in [(6, 0), (0, 4), (3, 2)]:
        stacks = (
            Stack.of([rows(2 * n, 2 * n + 2) for n in range(twos)], rows(0, 2), capacity=7),
            Stack.of([rows(2 * twos + 3 * n, 2 * twos + 3 * n + 3) for n in range(threes)], rows(0, 3), capacity=4),
        )
        assert_close(gradients(Microbatches(stacks=stacks, sample=rows(0, 3))), whole)
    assert len(traces) == 1


@pytest.mark.parametrize(("loss", "forward_passes"), [(fit_loss(), 1), (VarianceLoss(), 2)])
def test_only_a_coupled_loss_runs_the_model_twice(loss, forward_passes):
    step, state, batch = one_update(arrays(8), 2, train_losses={"loss": loss}, optimizer=optax.sgd(1.0))
    program = jax.jit(step.step).lower(state, batch).compile().as_text()
    assert program.count(" tanh(") == forward_passes


def test_a_metric_of_both_one_microbatch_and_the_whole_update_is_refused():
    mixed = trainer.metrics.Mean(values="grads.head.bias", mask="batch.y")
    step, state, batch = one_update(arrays(4), 2, train_metrics={"mixed": mixed})
    with pytest.raises(ConfigError, match=r"train_metrics\.mixed reads both"):
        step.step(state, batch)


def test_the_model_runs_only_inside_the_loop_over_a_stack_so_an_empty_one_costs_nothing():
    def run(weights, carry, microbatch, number):
        hidden, _ = jax.lax.scan(lambda x, _: (jnp.tanh(x @ weights), None), microbatch, length=5)
        sums = {"count": jnp.float32(1), "total": hidden.sum(), "squares": (hidden**2).sum()}
        return {"loss": Variance(sums)}, {}, carry

    def gradient(weights, batch):
        return accumulate(run, lambda losses: losses["loss"].compute(), weights, {}, batch)[0]

    rows = np.ones((8, 16), np.float32)
    batch = Microbatches((Stack.of([], rows, capacity=1), Stack.of([rows], rows, capacity=1)), sample=rows)
    program = jax.jit(gradient).lower(np.eye(16, dtype=np.float32), batch).compile().as_text()
    outermost = program[program.index("ENTRY") :]
    assert outermost.count(" while(") == 4  # Each stack has two passes.


def test_a_model_may_pass_its_weights_to_a_shard_map_of_its_own():
    mesh, whole = jax.make_mesh((1,), ("own",), (jax.sharding.AxisType.Auto,)), jax.sharding.PartitionSpec()
    multiply = jax.shard_map(jnp.multiply, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)

    def run(weight, carry, x, number):
        return {"loss": trainer.metrics.Average(multiply(weight, x).sum())}, {}, carry

    batch = Microbatches(stacks=(Stack(jnp.arange(4.0).reshape(2, 2), jnp.int32(2)),), sample=None)
    assert accumulate(run, lambda losses: losses["loss"].total, jnp.float32(3), {}, batch)[0] == 0 + 1 + 2 + 3
