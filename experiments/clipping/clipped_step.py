"""Clips each example's gradient, as DP-SGD does before it adds noise (Abadi et al. 2016, arXiv 1607.00133)."""

import dataclasses

import jax.numpy as jnp
import optax

import trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClippedStep(trainer.TrainStep):
    """Applies the mean of the examples' gradients, each scaled down to a norm of at most `max_norm`."""

    max_norm: float = 1.0

    def _step(self, state, batch):
        def clipped(example, number):
            grads = self.compute_gradients(state, example, microbatch=number).grads
            norm = optax.tree.norm(grads)
            return optax.tree.scale(self.max_norm / jnp.maximum(norm, self.max_norm), grads), norm > self.max_norm, 1

        total, too_long, count = trainer.sum_over_examples(clipped, batch)
        # The logs describe the whole update. Nothing reads this context's own gradient.
        context = self.compute_gradients(state, batch).replace(grads=optax.tree.scale(1 / count, total))
        return self.apply_gradients(state, context.log(clipped_share=too_long / count))
