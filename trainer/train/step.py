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
from trainer.core.from_root import from_root, inherit
from trainer.core.microbatches import sample_of
from trainer.core.subclassing import Subclassable
from trainer.core.trees import Tree
from trainer.errors import blaming
from trainer.models.binding import BoundModel, as_bound, bind
from trainer.models.frozen import FrozenModel, with_those_of_losses
from trainer.models.protocol import AnyModel
from trainer.train import updates
from trainer.train.accumulate import accumulate, accumulate_in_replicas
from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState
from trainer.train.computing import Precision, StepResult, compile_update, computing, exact_products, resolve_precision
from trainer.train.guard import GuardState, StaticLossScale, default_loss_scale
from trainer.train.initialize import Initializer, check_trainable
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import TrainState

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

    Example:
        >>> class SignStep(trainer.TrainStep):
        ...     def _step(self, state, batch):
        ...         context = self.compute_gradients(state, batch)
        ...         signs = jax.tree.map(jnp.sign, context.grads)
        ...         return self.apply_gradients(state, context.replace(grads=signs))
        >>> SignStep(optimizer=optax.sgd(0.01)).skip_nonfinite
        True
    """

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

    def init(
        self,
        elem_spec: Tree,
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
        params, collections = initializer_of(step).variables(skip_transforms=skip_transforms)

        def start(params: Tree) -> TrainState:
            opt_state = None if skip_optimizer else self.optimizer.init(params)
            ema = None if skip_optimizer or self.ema_decay is None else jax.tree.map(jnp.copy, params)
            state = TrainState(jnp.int32(0), {}, {}, opt_state, guard=GuardState.start(self._scaler.scale), ema=ema)
            return step.sharding.constrain_state(state)

        if skip_optimizer:
            return jax.jit(start)(params).replace(params=params, collections=collections)
        check_trainable(self.optimizer, params, collections)
        state = jax.jit(start)(params).replace(params=params, collections=collections)
        frozen = {name: _frozen_weights(step, name, state, skip_transforms) for name in frozen_models_of(step)}
        return state.replace(frozen_models=frozen)

    def step(
        self,
        state: TrainState,
        batch: Tree,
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

    def _step(self, state: TrainState, batch: Tree) -> tuple[TrainState, Context]:
        """Makes one update from all of its examples. Returns the new state, and the context to log."""
        return self.apply_gradients(state, self.compute_gradients(state, batch))

    def compute_gradients(
        self, state: TrainState, batch: Tree, *, losses: Sequence[str] | None = None, wrt: Sequence[str] | None = None
    ) -> Context:
        """Computes the gradient of a whole update at `state.params`, one microbatch at a time.

        Args:
            state: The weights to differentiate at, and the step that the random keys depend on.
            batch: All examples of the update: a tree of arrays, or `Microbatches`.
            losses: The names of the losses whose weighted sum is differentiated. By default, all of them.
            wrt: Patterns over dotted parameter paths, such as `"generator"` or `"*.bias"`. Only what they match is
                differentiated, and the other gradients are zero. By default, all trained parameters.

        Returns:
            A context with `grads`, from which any loss scale has been removed, and with `loss_total`. It has the
            merged states of all losses and metrics, whichever were differentiated.
        """
        step = self._bound(batch)
        names = step.aux.choose_losses(losses)
        trained, others = updates.split_params(state, wrt)
        scale = self._scaler.current(state.guard.loss_scale)

        def with_others(trained: Tree, others: Tree) -> Tree:
            return trees.merge(others, trained) if others else trained

        def run(trained: Tree, mutable: Tree, microbatch: Tree, number: jax.Array) -> tuple[Tree, Tree, Tree]:
            now = state.replace(params=with_others(trained, others), collections={**state.collections, **mutable})
            seen = step.aux.observe(step.forward(now, microbatch, train=True, microbatch=number))
            only_logged = dict(seen.loss_states)
            minimized = {name: only_logged.pop(name) for name in names}
            updated = {name: seen.collections[name] for name in mutable}
            return minimized, (only_logged, seen.metric_states, seen.summary_states), updated

        def scaled_loss(minimized: Tree) -> jax.Array:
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
        return step.forward(state, sample_of(batch), train=True).replace(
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

    def forward(self, state: TrainState, batch: Tree, *, train: bool, microbatch: ArrayLike = 0) -> Context:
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
        with computing(self.sharding, self.precision, state):
            context = self.bound_model.call(
                Context(step=state.step, batch=batch, params=state.params, collections=state.collections),
                train=train,
                rngs=self.rng_streams.keys("train" if train else "eval", state.step, microbatch),
                dtype=resolve_precision(self.precision),
                keys=self.aux.wanted_keys,
            )
        frozen_preds = {}
        for name in state.frozen_models or {}:
            if step := self._frozen_steps.get(name):
                frozen_state = state.of_frozen_model(name, is_initial_model=step is self)
                frozen_preds[name] = step.forward(frozen_state, batch, train=False).preds
        return context.replace(frozen_preds=frozen_preds)

    def bind(self, elem_spec: Tree, *, model_method: str | None = None) -> Self:
        """Returns this step with its model bound to inputs, so that the hooks of its submodules count.

        The `Trainer` binds its step once. One that is not bound binds itself in `init`, `step` and `compute_gradients`.

        Args:
            elem_spec: A batch, or just its shapes.
            model_method: The method to initialize the model through, instead of `__call__`.
        """
        model, microbatch = self.bound_model, sample_of(elem_spec)
        if not model.is_bound_to(microbatch, model_method):
            model = bind(self.model, microbatch, jax.eval_shape(lambda: self.rng_streams.keys("init")), model_method)
        if self.aux.model is model and self.sharding.model is model:
            return self
        aux, sharding = dataclasses.replace(self.aux, model=model), dataclasses.replace(self.sharding, model=model)
        return dataclasses.replace(self, aux=aux, sharding=sharding)

    @property
    def bound_model(self) -> BoundModel:
        """The model with its parts and their hooks. Until the step is bound, its only part is the outermost module."""
        model = self.aux.model
        return model if isinstance(model, BoundModel) and model.module is self.model else as_bound(self.model)

    def _bound(self, batch: Tree) -> Self:
        return self.bind(batch) if self.bound_model.microbatch is None else self

    def _guarded_step(self, state: TrainState, batch: Tree, losses: bool, metrics: bool, summaries: bool) -> StepResult:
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
    def _frozen_steps(self) -> dict[str, "TrainStep"]:
        """The step that loads and runs each frozen model, bound to the same inputs as this one."""
        steps = {}
        for name, frozen in frozen_models_of(self).items():
            steps[name] = self
            if not frozen.is_initial_model:
                with blaming(f"the frozen model {name!r}"):
                    steps[name] = dataclasses.replace(frozen_step(self, frozen), freeze=["*"])
                    if self.bound_model.microbatch is not None:
                        steps[name] = steps[name].bind(self.bound_model.microbatch)
        return steps

    @property
    def _scaler(self) -> StaticLossScale:
        return self.loss_scale or default_loss_scale(resolve_precision(self.precision))


def initializer_of(step: TrainStep) -> Initializer:
    dtype = resolve_precision(step.precision)
    return Initializer(step.bound_model, step.rng_streams, step.sharding, step.init_transform, step.freeze, dtype)


def frozen_models_of(step: TrainStep) -> dict[str, FrozenModel]:
    return with_those_of_losses(step.frozen_models, step.aux.losses.values())


def frozen_step(step: TrainStep, frozen: FrozenModel) -> TrainStep:
    """A step whose `init` and `forward` load and run `frozen`, on the mesh of `step` and in its precision."""
    if frozen.is_initial_model:
        return step
    model = frozen.module(step.model)
    shared = {name: getattr(step, name) for name in ("rng_streams", "precision", "deterministic")}
    new = TrainStep(model=model, sharding=dataclasses.replace(step.sharding, model=model), **shared)
    return dataclasses.replace(new, init_transform=inherit(frozen.init_transform or InitTransform(), new))


def _frozen_weights(step: TrainStep, name: str, state: TrainState, skip_transforms: bool) -> Tree:
    """A frozen model's variables, with its parameters in the type of the computation."""
    dtype = resolve_precision(step.precision)
    if (other := step._frozen_steps[name]) is step:  # It shares the weights that are frozen anyway.
        collections = {key: tree for key, tree in state.collections.items() if key != FROZEN}
        params, collections = jax.tree.map(jnp.copy, (trees.cast_floats(state.params, dtype), collections))
    else:
        with blaming(f"the frozen model {name!r}"):
            _, collections = initializer_of(other).variables(skip_transforms=skip_transforms)
        params = trees.cast_floats(collections.pop(FROZEN, {}), dtype)
    weights = {"params": params, "collections": collections}
    return jax.device_put(weights, step.sharding.of_state(weights))
