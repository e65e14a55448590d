"""Scores a packed batch with a checkpoint, on one device or on a mesh. It needs no torch."""

import jax
import numpy as np

import trainer
from tests.decoding import shapes_of


def use_devices(count):
    jax.config.update("jax_num_cpu_devices", count)


def score_and_export(source, batch, folder, **mesh):
    """Returns the labels' scores, and exports the weights and the gradients of the mean log-probability.

    Exported as if they were weights, the gradients arrive in transformers' own layout.
    """
    model, scored = trainer.models.Decoder(pretrained=str(source)), batch["labels"] >= 0
    sharding = trainer.ShardingStrategy(**mesh, model=model, min_size_to_shard=64)
    shapes = shapes_of(model)
    shapes = jax.tree.map(lambda shape, place: shape.update(sharding=place), shapes, sharding.of_state(shapes))
    params = model.initial_weights().transform({"params": shapes})["params"]

    def mean_log_prob(params, batch):
        scores = model.apply({"params": params}, batch).scores
        return scores.log_prob.sum() / scored.sum(), scores

    def gradients(params, batch):
        with sharding.placing():
            return jax.grad(mean_log_prob, has_aux=True)(params, batch)

    grads, scores = jax.jit(gradients)(params, sharding.put_batch(batch))
    model.export(params, folder / "weights")
    assert model.check_export(params, folder / "weights") == 0
    model.export(grads, folder / "grads")
    return {name: np.asarray(getattr(scores, name))[scored] for name in ("log_prob", "logsumexp")}
