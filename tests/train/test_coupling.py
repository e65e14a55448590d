"""A user's loss either gives the same in microbatches as whole, or is refused."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trainer
from tests.toy import arrays, assert_close, column, make_trainer, tiny_dpo
from trainer.errors import ConfigError
from trainer.losses import FunctionLoss, ModelLoss

DATA = arrays(16) | {"mask": np.tri(16, 3, dtype=np.float32)[np.arange(16) % 3]}


class Towers(nn.Module):
    """Its output starts at zero, where every loss is the same for all examples."""

    noise: float = 0.0

    @nn.compact
    def __call__(self, batch):
        y = nn.Dense(3, kernel_init=nn.initializers.zeros)(batch["x"])
        y += self.noise * jax.random.normal(self.make_rng("default"), y.shape) if self.noise else 0
        errors = y**2 * batch["mask"]
        return {"y": y, "mean": errors.mean(), "token_mean": errors.sum() / batch["mask"].sum()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class InBatch(trainer.losses.Loss):
    queries: trainer.Key = "preds.y"
    answers: trainer.Key = "batch.x"

    def get_values(self, queries, answers):
        return -jnp.diag(jax.nn.log_softmax(queries @ answers.T))


class AllPairs(trainer.metrics.Collected):
    def compute(self):
        logits = jnp.where(self.mask, self.columns["queries"] @ self.columns["answers"].T, -1e9)
        return trainer.metrics.Average.of(-jnp.diag(jax.nn.log_softmax(logits)), self.mask).compute()


class CollectedInBatch(InBatch):
    def get_state(self, queries, answers):
        return AllPairs.of(jnp.ones(len(queries)), queries=queries, answers=answers)


def data(batch_size=8, microbatch_size=None):
    return trainer.data.InMemory(data=DATA, batch_size=batch_size, microbatch_size=microbatch_size)


def make(loss, microbatch_size, **changes):
    fields = {"model": Towers(), "train_ds": data(8, microbatch_size), "optimizer": optax.sgd(0.1)}
    return make_trainer(train_losses={"own": loss}, num_train_steps=2, **fields | changes)


@pytest.mark.parametrize(
    ("loss", "microbatch_size"),
    [
        (InBatch(), 4),
        (InBatch(), 1),
        (ModelLoss(preds="preds.token_mean"), 1),
        (FunctionLoss(loss_fn=lambda y, x: ((y - y.mean(0)) * x).mean(), preds="preds.y", labels="batch.x"), 4),
    ],
)
def test_a_loss_that_depends_on_the_split_is_refused_before_anything_is_written(loss, microbatch_size, tmp_path):
    with pytest.raises(ConfigError, match=r"train_losses\.own depends on how its examples are split"):
        make(loss, microbatch_size, workdir=tmp_path).train()
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_mean_over_examples_is_accepted_even_from_a_random_model(noise):
    run = make(ModelLoss(preds="preds.mean"), 3, model=Towers(noise), precision="bfloat16")
    assert run.train()[0].step == 2


def test_collected_examples_give_the_whole_batchs_loss_and_a_log_line_keeps_updates_apart(tmp_path):
    whole, _ = make(InBatch(), None, eval_ds=data(), workdir=tmp_path / "whole").train()
    split, _ = make(CollectedInBatch(), 3, workdir=tmp_path / "split", log_metrics_every=2).train()
    assert_close(split.params, whole.params)
    each = column(tmp_path / "whole", "losses/own")
    assert_close([each[0], *column(tmp_path / "split", "losses/own")], [np.log(8), np.mean(each)])


@pytest.mark.parametrize("eval_ds", [data(4), data(8, 4)])
def test_an_evaluation_in_other_batches_than_trainings_is_refused(eval_ds):
    with pytest.raises(ConfigError, match=r"(?s)evals\.eval\.losses\.own depends.*training's batch_size, 8"):
        make(InBatch(), None, eval_ds=eval_ds).train()


def test_our_own_losses_are_not_tried():
    shipped = [trainer.losses.DPO(), trainer.losses.CausalLM(), trainer.losses.KTO(), trainer.losses.GRPO()]
    assert not any(loss.has_users_code for loss in shipped)
    assert trainer.losses.DPO(loss_type=lambda pairs: pairs.margin).has_users_code


@pytest.mark.end_to_end
def test_a_preference_function_that_compares_packed_pairs_by_itself_is_refused(tiny_model, tmp_path):
    centred = trainer.losses.DPO(loss_type=lambda pairs: (pairs.margin - pairs.margin.mean()) ** 2)
    cfg = trainer.config.override(trainer.config.load("dpo"), tiny_dpo(tiny_model, tmp_path))
    with pytest.raises(ConfigError, match="depends on how its examples are split"):
        dataclasses.replace(trainer.config.build(cfg), train_losses={"centred": centred}).train()
