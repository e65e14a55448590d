"""One optimizer update."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from trainer.checkpoints.init_transform import InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.from_root import from_root
from trainer.core.microbatches import Update, sample_of
from trainer.core.subclassing import Subclassable
from trainer.core.trees import Arrays, Params
from trainer.data.model_columns import ModelColumn
from trainer.models.binding import BoundModel, as_bound
from trainer.models.frozen import FrozenModel, with_those_of_losses
from trainer.models.protocol import AnyModel, Variables
from trainer.train import updates
from trainer.train.accumulate import LossStates, Outcome, accumulate, accumulate_in_replicas
from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState
from trainer.train.computing import Precision, StepResult, compile_update, exact_products
from trainer.train.placed_model import FrozenModels, PlacedModel, check_trainable
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import DynamicLossScale, GuardState, StaticLossScale, TrainState

__all__ = ["TrainStep"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStep(Subclassable):
    """Initializes the train state and updates it. Every field but `aux` defaults to the `Trainer`'s of that name.

    For an update of your own, override `_step` and build it from `compute_gradients` and `apply_gradients`. They take
    care of packing, accumulation, sharding and loss scaling, and an update that is not finite is still skipped.

    Attributes:
        model: A linen module, or a `trainer.models.Nnx`. Its own losses and sharding rules are used.
        optimizer: Turns gradients into updates.
        rng_streams: The random keys that the model gets.
        sharding: The device mesh, and how the state and the batch are split over it.
        init_transform: Changes the initial variables, after the model has loaded its own weights.
        freeze: Patterns over dotted parameter paths. What they match gets no gradient and no optimizer state.
        precision: The type of the computation, over float32 weights. By default it is the best for the device.
        loss_scale: By default the scale is dynamic for float16, and there is none for other types.
        skip_nonfinite: Whether an update whose loss or gradient is not finite leaves the state as it was.
        ema_decay: If set, `state.ema` keeps a moving average of the weights with this decay.
        aux: The losses, metrics and summaries. By default they are those of the `Trainer`.
        deterministic: Whether a GPU uses only operations that give the same bits each time.
        frozen_models: Models that `forward` runs beside the trained one. Those that the losses ask for are added.
        step_columns: Columns of the batch that `forward` computes with the initial model, if a loss or a metric reads
            them. By default they are those of `train_ds`.

    Example:
        >>> class SignStep(trainer.TrainStep):
        ...     def _step(self, state, batch):
        ...         context = self.compute_gradients(state, batch)
        ...         signs = jax.tree.map(jnp.sign, context.grads)
        ...         return self.apply_gradients(state, context.replace(grads=signs))
        >>> SignStep(optimizer=optax.sgd(0.01)).skip_nonfinite
        True
    """

    takes_trees = True

    model: AnyModel = from_root("model")
    optimizer: optax.GradientTransformation = from_root("optimizer")
    rng_streams: RngStreams = from_root("rng_streams", RngStreams())
    sharding: ShardingStrategy = from_root("sharding", ShardingStrategy())
    init_transform: InitTransform = from_root("init_transform", InitTransform())
    freeze: Sequence[str] = from_root("freeze", ())
    precision: Precision | None = from_root("precision", None)
    loss_scale: StaticLossScale | None = from_root("loss_scale", None)
    skip_nonfinite: bool = from_root("skip_nonfinite", True)
    ema_decay: float | None = from_root("ema_decay", None)
    aux: Auxiliaries = Auxiliaries()
    deterministic: bool = from_root("deterministic", False)
    frozen_models: Mapping[str, FrozenModel] = from_root("frozen_models", {})
    step_columns: Mapping[str, ModelColumn] = from_root("train_ds.step_columns", {})

    def init(
        self,
        elem_spec: Update,
        *,
        model_method: str | None = None,
        skip_transforms: bool = False,
        skip_optimizer: bool = False,
    ) -> TrainState:
        """Returns the state before the first update. Override it to fill `state.extra`.

        Args:
            elem_spec: A batch, or just its shapes.
            model_method: The method to initialize the model through, instead of `__call__`.
            skip_transforms: Leave the weights random: load no pretrained ones and run no `init_transform`.
            skip_optimizer: Leave out what only training needs: `opt_state`, `ema` and the frozen models.
        """
        step = self.bind(elem_spec, model_method=model_method)
        params, collections = step._model.variables(skip_transforms=skip_transforms)
        if not skip_optimizer:
            check_trainable(self.optimizer, params, collections)

        @jax.jit
        def start(params: Params) -> TrainState:
            opt_state = None if skip_optimizer else self.optimizer.init(params)
            ema = None if skip_optimizer or self.ema_decay is None else jax.tree.map(jnp.copy, params)
            state = TrainState(jnp.int32(0), {}, {}, opt_state, guard=GuardState.start(self._scaler.scale), ema=ema)
            return step.sharding.constrain_state(state)

        state = start(params).replace(params=params, collections=collections)
        if skip_optimizer:
            return state
        return state.replace(frozen_models=step._frozen.initial_weights(state, skip_transforms=skip_transforms))

    def step(
        self,
        state: TrainState,
        batch: Update,
        *,
        return_losses: bool = False,
        return_metrics: bool = False,
        return_summaries: bool = False,
        checkify_error_categories: Collection[type] = frozenset(),
    ) -> tuple[TrainState, AuxiliariesState]:
        """Runs `_step` under `jit`, and undoes the update if it is not finite.

        Args:
            state: It is donated, so use only the returned state afterwards.
            batch: All examples of the update: a tree of arrays, or `Microbatches`.
            return_losses: Whether to return the states of the losses.
            return_metrics: Whether to return the states of the metrics.
            return_summaries: Whether to return the states of the summaries.
            checkify_error_categories: The `checkify` errors to look for. They are returned as `error`.

        Returns:
            The new state, and the states that were asked for.
        """
        wanted = (return_losses, return_metrics, return_summaries)
        return self._compiled_step(state, batch, wanted, frozenset(checkify_error_categories))

    def _step(self, state: TrainState, batch: Update) -> tuple[TrainState, Context]:
        """Makes one update from all of its examples. Returns the new state, and the context to log."""
        return self.apply_gradients(state, self.compute_gradients(state, batch))

    def compute_gradients(
        self,
        state: TrainState,
        batch: Update,
        *,
        losses: Sequence[str] | None = None,
        wrt: Sequence[str] | None = None,
        microbatch: ArrayLike = 0,
    ) -> Context:
        """Computes the gradient of a whole update at `state.params`, one microbatch at a time.

        Args:
            state: The weights to differentiate at, and the step that the random keys depend on.
            batch: All examples of the update: a tree of arrays, or `Microbatches`.
            losses: The names of the losses whose weighted sum is differentiated. By default, all of them.
            wrt: Patterns over dotted parameter paths, such as `"generator"` or `"*.bias"`. Only what they match is
                differentiated, and the other gradients are zero. By default, all trained parameters.
            microbatch: If `batch` is only a part of the update, its number, which the random keys depend on.

        Returns:
            A context with `grads`, from which any loss scale has been removed, and with `loss_total`. It has the
            merged states of all losses and metrics, whichever were differentiated.
        """
        step = self._bound(batch)
        names = step.aux.choose_losses(losses)
        trained, others = updates.split_params(state, wrt)
        scale = self._scaler.current(state.guard.loss_scale)

        def with_others(trained: Params, others: Params) -> Params:
            return trees.merge(others, trained) if others else trained

        def run(trained: Params, mutable: Variables, arrays: Arrays, number: jax.Array) -> Outcome:
            now = state.replace(params=with_others(trained, others), collections={**state.collections, **mutable})
            seen = step.aux.observe(step.forward(now, arrays, train=True, microbatch=microbatch + number))
            only_logged = dict(seen.loss_states)
            minimized = {name: only_logged.pop(name) for name in names}
            updated = {name: seen.collections[name] for name in mutable}
            return minimized, (only_logged, seen.metric_states, seen.summary_states), updated

        def scaled_loss(minimized: LossStates) -> jax.Array:
            return step.aux.total(minimized, state.step) * scale

        mutable = {name: tree for name, tree in state.collections.items() if name != FROZEN}
        with step.sharding.placing():
            separately = not mutable and step.sharding.has_separate_replicas(batch)
            over_microbatches = accumulate_in_replicas if separately else accumulate
            grads, minimized, (only_logged, metrics, summaries), mutable = over_microbatches(
                run, scaled_loss, trained, mutable, batch
            )
        grads = with_others(grads, jax.tree.map(jnp.zeros_like, others))
        # The compiler drops this forward pass unless something reads its `preds`, or shares it if it is the only one.
        return step.forward(state, sample_of(batch), train=True, microbatch=microbatch).replace(
            batch=batch,
            collections={**state.collections, **mutable},
            loss_states={**minimized, **only_logged},
            loss_total=step.aux.total(minimized, state.step),
            grads=step.sharding.constrain_state(jax.tree.map(lambda grad: grad / scale, grads)),
            metric_states=metrics,
            summary_states=summaries,
            wrt=None if wrt is None else frozenset(trees.named_leaves(trained)),
        )

    def apply_gradients(self, state: TrainState, context: Context) -> tuple[TrainState, Context]:
        """Lets the optimizer apply `context.grads`.

        If the context was computed with `wrt`, this is one part of an update. The other parameters and their optimizer
        state then stay as they are, unless you have given them a gradient, and so does `state.step`.

        Args:
            state: The state to update.
            context: What `compute_gradients` returned, possibly with other `grads`.

        Returns:
            The new state, and the context with its `updates` and `opt_state`.
        """
        changes, opt_state = updates.optimize(self.optimizer, state, context, self.skip_nonfinite)
        state = state.replace(
            step=state.step + 1 if context.wrt is None else state.step,
            params=optax.apply_updates(state.params, changes),
            collections=state.collections if context.collections is None else context.collections,
            opt_state=opt_state,
        )
        return state, context.replace(updates=changes, opt_state=opt_state)

    def forward(self, state: TrainState, batch: Arrays, *, train: bool, microbatch: ArrayLike = 0) -> Context:
        """Runs the model on one microbatch. Training, evaluation and reference scoring all come through here.

        Args:
            state: The weights, and the step that the random keys depend on.
            batch: One microbatch, as a tree of arrays.
            train: Whether the model is in training mode.
            microbatch: The number of the microbatch in its update, which the random keys also depend on.

        Returns:
            A context with `preds`, `interms`, `frozen_preds` and the updated `collections`.
        """
        batch = self.sharding.constrain_batch(batch)
        context = self._model.call(state, batch, train=train, microbatch=microbatch, keys=self.aux.wanted_keys)
        return self._frozen.added_to(context, state, self.forward)

    def bind(self, elem_spec: Update, *, model_method: str | None = None) -> Self:
        """Returns this step with its model bound to inputs, so that the hooks of its submodules count.

        The `Trainer` binds its step once. One that is not bound binds itself in `init`, `step` and `compute_gradients`.

        Args:
            elem_spec: A batch, or just its shapes.
            model_method: The method to initialize the model through, instead of `__call__`.
        """
        placed = self._model.bound_to(sample_of(elem_spec), model_method)
        if placed is self._model and self.aux.model is placed.model:
            return self
        aux = dataclasses.replace(self.aux, model=placed.model)
        return dataclasses.replace(self, aux=aux, sharding=placed.sharding)

    @property
    def bound_model(self) -> BoundModel:
        """The model with its parts and their hooks. Until the step is bound, its only part is the outermost module."""
        model = self.aux.model
        return model if isinstance(model, BoundModel) and model.module is self.model else as_bound(self.model)

    def _bound(self, batch: Update) -> Self:
        return self.bind(batch) if self.bound_model.microbatch is None else self

    def _guarded_step(
        self, state: TrainState, batch: Update, losses: bool, metrics: bool, summaries: bool
    ) -> StepResult:
        step = self._bound(batch)
        with exact_products(self.precision):
            updated, context = step._step(state, batch)
        context = step.aux.update_context(context if context.step is not None else context.replace(step=state.step))
        if self.ema_decay is not None:
            updated = updated.replace(ema=updates.moving_average(state, updated.params, self.ema_decay))
        updated = updates.guarded(state, updated, context, self._scaler, self.skip_nonfinite)
        aux = step.aux.states(context, losses=losses, metrics=metrics, summaries=summaries).replace(guard=updated.guard)
        return step.sharding.constrain_state(updated), jax.lax.with_sharding_constraint(aux, step.sharding.replicated)

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., StepResult]:
        return compile_update(self._guarded_step, deterministic=self.deterministic)

    @functools.cached_property
    def _model(self) -> PlacedModel:
        return PlacedModel(
            self.bound_model, self.sharding, self.rng_streams, self.precision, self.init_transform, self.freeze
        )

    @functools.cached_property
    def _frozen(self) -> FrozenModels:
        columns = {name: each for name, each in self.step_columns.items() if f"batch.{name}" in self.aux.wanted_keys}
        models = {**dict.fromkeys(columns, FrozenModel()), **self.frozen_models}
        return FrozenModels(self._model, with_those_of_losses(models, self.aux.losses.values()), columns)

    @property
    def _scaler(self) -> StaticLossScale:
        return self.loss_scale or (DynamicLossScale() if self._model.dtype == "float16" else StaticLossScale())
