"""Sharpness-aware minimization (Foret et al. 2021, arXiv 2010.01412) as a custom step."""

import dataclasses

import optax

import trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamStep(trainer.TrainStep):
    """Applies the gradient found at the worst weights within `rho` of the current ones."""

    takes_trees = True

    rho: float = 0.05

    def _step(self, state, batch):
        context = self.compute_gradients(state, batch)
        uphill = self.rho / (optax.tree.norm(context.grads) + 1e-12)
        worst = state.replace(params=optax.tree.add_scale(state.params, uphill, context.grads))
        # The logs describe the current weights; only the gradient comes from the worst ones.
        return self.apply_gradients(state, context.replace(grads=self.compute_gradients(worst, batch).grads))
