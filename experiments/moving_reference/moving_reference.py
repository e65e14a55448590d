"""DPO against a reference that slowly follows the policy (Gorbatovski et al. 2024, arXiv 2404.09656)."""

import dataclasses

import optax

import trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class MovingReferenceStep(trainer.TrainStep):
    """Keeps the reference's weights in `state.extra`, and offers its scores as `interms.reference`."""

    takes_trees = True

    rate: float = 0.05

    def init(self, elem_spec, **options):
        state = super().init(elem_spec, **options)
        return state.replace(extra=state.params)

    def forward(self, state, batch, **options):
        reference = super().forward(state.replace(params=state.extra), batch, train=False)
        scores = trainer.losses.completion_log_probs(reference.preds, batch)
        context = super().forward(state, batch, **options)
        return context.replace(interms={**context.interms, "reference": scores})

    def _step(self, state, batch):
        state, context = super()._step(state, batch)
        return state.replace(extra=optax.incremental_update(state.params, state.extra, self.rate)), context
