import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trainer
from experiments.clipping.clipped_step import ClippedStep
from tests.on_devices import on_devices
from tests.toy import ROOT, Linear, Mlp, assert_close, column, make_trainer, train_config, write_pairs, write_rows
from trainer.errors import ConfigError


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_clipping_each_example_gives_the_update_worked_by_hand(microbatch_size):
    # From weights of 0, the gradient of (w·x + b - y)² is -2y(x, 1). These have the norms 6, 0.6 and 14.
    data = {"x": np.float32([[2, 2], [2, -2], [0, 0]]), "y": np.float32([[1], [0.1], [-7]])}
    ds = trainer.data.InMemory(data=data, batch_size=3, microbatch_size=microbatch_size)
    run = make_trainer(model=Linear(), train_ds=ds, trainstep=ClippedStep(max_norm=3.0), optimizer=optax.sgd(1.0))
    state = run.init_state()
    state = state.replace(params=jax.tree.map(jnp.zeros_like, state.params))
    state, aux = run.trainstep.step(state, next(iter(ds)), return_losses=True, return_metrics=True)
    by_hand = (np.array([2, 2, 1]) + np.array([0.4, -0.4, 0.2]) + np.array([0, 0, -3])) / 3
    assert_close(state.params["head"], {"kernel": by_hand[:2, None], "bias": by_hand[2:]})
    values = aux.compute()
    assert_close([values["metrics/clipped_share"], values["losses/fit"]], [2 / 3, (1 + 0.01 + 49) / 3])


@pytest.mark.parametrize("seed", range(3))
def test_every_part_is_seen_once_under_a_number_of_its_own(seed):
    count, size = map(int, np.random.default_rng(seed).integers([3, 1], [12, 5]))
    ds = trainer.data.InMemory(data={"x": np.arange(count)}, batch_size=count, microbatch_size=size)

    def seen(part, number):
        return jax.nn.one_hot(part["x"], count).sum(0), jax.nn.one_hot(number, count)

    for over, parts in ((trainer.sum_over_examples, count), (trainer.sum_over_microbatches, -(-count // size))):
        examples, numbers = over(seen, next(iter(ds)))
        assert examples.tolist() == [1] * count and numbers.tolist() == [1] * parts + [0] * (count - parts)


def test_microbatches_get_the_dropout_that_they_have_in_the_whole_update():
    class OneByOne(trainer.TrainStep):
        def _step(self, state, batch):
            def half(microbatch, number):
                return optax.tree.scale(0.5, self.compute_gradients(state, microbatch, microbatch=number).grads)

            grads = trainer.sum_over_microbatches(half, batch)
            return self.apply_gradients(state, self.compute_gradients(state, batch).replace(grads=grads))

    usual = make_trainer(model=Mlp(dropout=0.5), num_train_steps=2, optimizer=optax.sgd(0.1))
    usual = dataclasses.replace(usual, train_ds=dataclasses.replace(usual.train_ds, microbatch_size=2))
    assert_close(dataclasses.replace(usual, trainstep=OneByOne()).train()[0].params, usual.train()[0].params)


def _change_of_weights(name, model, path, batch_size, trainstep):
    overrides = [f"model.pretrained={model}", f"train_ds.path={path}", f"train_ds.batch_size={batch_size}"]
    overrides += ["eval_ds=None", "optimizer=optax.sgd(1.0)", "train_ds.shuffle=False", "num_train_steps=1"]
    if name == "dpo":
        overrides.append("train_losses.dpo.reference_free=True")
    run = trainer.config.build(trainer.config.override(trainer.config.load(name), overrides))
    run = dataclasses.replace(run, trainstep=trainstep)
    for batch in run._plan.first_batches(3 // batch_size):
        before = jax.device_get(run.init_state().params)
        after, _ = run._plan.step(run.init_state(), batch.arrays)
        yield jax.tree.map(np.subtract, before, jax.device_get(after.params))


def _compare_with_updates_of_one_example(name, model, path):
    each = list(_change_of_weights(name, model, path, 1, trainer.TrainStep()))
    norms = [float(optax.tree.norm(grads)) for grads in each]
    limit = float(np.median(norms))
    scales = [min(1, limit / norm) / 3 for norm in norms]
    expected = jax.tree.map(lambda *leaves: sum(map(np.multiply, scales, leaves)), *each)
    (clipped,) = _change_of_weights(name, model, path, 3, ClippedStep(max_norm=limit))
    assert min(scales) < 0.99 / 3
    assert_close(clipped, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "devices"), [("sft", 1), pytest.param("dpo", 2, marks=pytest.mark.integration)])
def test_a_packed_example_has_the_gradient_of_an_update_of_its_own(name, devices, tiny_model, tmp_path):
    if name == "dpo":
        on_devices(
            devices, _compare_with_updates_of_one_example, name, tiny_model, write_pairs(tmp_path / "a.jsonl", 3)
        )
    else:
        rows = [{"prompt": f"{n} is", "completion": " blue" + " and black" * n} for n in range(3)]
        _compare_with_updates_of_one_example(name, tiny_model, write_rows(tmp_path / "a.jsonl", rows))


def test_trees_are_refused():
    with pytest.raises(ConfigError, match="takes_trees"):
        trainer.sum_over_examples(lambda example, number: 1, {"example_mask": jnp.ones((1, 2), bool), "reach": 0})


@pytest.mark.integration
def test_the_experiments_config_trains(tiny_model, tmp_path):
    overrides = [f"model.pretrained={tiny_model}", "num_train_steps=2", "eval_ds=None", "trainstep.max_norm=1e-3"]
    train_config(ROOT / "experiments/clipping/sft_clipped.py", tmp_path, *overrides)
    assert column(tmp_path, "metrics/clipped_share") == [1, 1]
