"""One optimizer update."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.from_root import adjust, from_root, inherit, is_given
from trainer.core.microbatches import sample_of
from trainer.core.quantized import count_parameters, quantized_in
from trainer.core.subclassing import Subclassable
from trainer.core.trees import Tree
from trainer.errors import ConfigError, UserError
from trainer.models import calling
from trainer.models.frozen import FrozenModel
from trainer.models.hooks import has_attached_hooks, hooks_of
from trainer.models.protocol import AnyModel
from trainer.system import devices, placement
from trainer.train import guard, initialize, turns
from trainer.train.accumulate import accumulate, accumulate_in_replicas
from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState
from trainer.train.compiler_options import compiler_options
from trainer.train.guard import DynamicLossScale, GuardState, StaticLossScale
from trainer.train.precision import Precision, resolve_precision
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy
from trainer.train.state import TrainState

__all__ = ["TrainStep"]

_MOST_MEMORY_PLANNED = 0.92  # The rest is for what an estimate misses, for batches, and for fragmentation.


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

    def __post_init__(self) -> None:
        self._after_inheriting()

    def _after_inheriting(self) -> None:
        """A step that is given a model of its own takes the losses and the sharding rules of that model."""
        for name in ("aux", "sharding") if is_given(self, "model") else ():
            if (part := getattr(self, name)).model is not self.model:
                adjust(self, name, dataclasses.replace(part, model=self.model))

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
        if not has_attached_hooks(self.model):  # This state was not made by `init`.
            jax.eval_shape(self._create_variables, batch)
        names = self.aux.choose_losses(losses)
        trained, others = (state.params, {}) if wrt is None else _split_params(state, wrt)
        scale = self._scaler.current(state.guard.loss_scale)

        def with_others(trained: Tree, others: Tree) -> Tree:
            return trees.merge(others, trained) if others else trained

        def run(trained: Tree, mutable: Tree, microbatch: Tree, number: jax.Array) -> tuple[Tree, Tree, Tree]:
            now = state.replace(params=with_others(trained, others), collections={**state.collections, **mutable})
            seen = self.aux.observe(self.forward(now, microbatch, train=True, microbatch=number))
            only_logged = dict(seen.loss_states)
            minimized = {name: only_logged.pop(name) for name in names}
            updated = {name: seen.collections[name] for name in mutable}
            return minimized, (only_logged, seen.metric_states, seen.summary_states), updated

        def scaled_loss(minimized: Tree) -> jax.Array:
            return self.aux.total(minimized, state.step) * scale

        mutable = {name: tree for name, tree in state.collections.items() if name != FROZEN}
        with self.sharding.placing():
            separately = not mutable and self.sharding.has_separate_replicas(batch)
            over_microbatches = accumulate_in_replicas if separately else accumulate
            grads, minimized, (only_logged, metrics, summaries), mutable = over_microbatches(
                run, scaled_loss, trained, mutable, batch
            )
        grads = with_others(grads, jax.tree.map(jnp.zeros_like, others))
        # The compiler drops this forward pass unless something reads its `preds`, or shares it if it is the only one.
        return self.forward(state, sample_of(batch), train=True).replace(
            batch=batch,
            collections={**state.collections, **mutable},
            loss_states={**minimized, **only_logged},
            loss_total=self.aux.total(minimized, state.step),
            grads=self.sharding.constrain_state(jax.tree.map(lambda grad: grad / scale, grads)),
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
        before = turns.count_updates(state.opt_state, state.step - state.guard.skipped, state.params, context.wrt)
        updates, opt_state = self.optimizer.update(context.grads, before, state.params)
        if context.wrt is not None:
            updates, opt_state = turns.hold_others(context.wrt, context.grads, updates, opt_state, state.opt_state)
            if self.skip_nonfinite:  # Only the weights can tell the guard about a turn before the last.
                finite = guard.all_finite(context.loss_total, context.grads)
                updates = jax.tree.map(lambda update: jnp.where(finite, update, jnp.nan), updates)
        state = state.replace(
            step=state.step + 1 if context.wrt is None else state.step,
            params=optax.apply_updates(state.params, updates),
            collections=state.collections if context.collections is None else context.collections,
            opt_state=opt_state,
        )
        return state, context.replace(updates=updates, opt_state=opt_state)

    def forward(self, state: TrainState, batch: Tree, *, train: bool, microbatch: Any = 0) -> Context:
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
        with self.computing(state):
            context = calling.call_model(
                self.model,
                Context(step=state.step, batch=batch, params=state.params, collections=state.collections),
                train=train,
                rngs=self.rng_streams.keys("train" if train else "eval", state.step, microbatch),
                dtype=resolve_precision(self.precision),
                keys=self.aux.wanted_keys,
            )
        frozen_preds = {}
        for name, step in self.frozen_steps.items() if state.frozen_models else ():
            if weights := state.frozen_models.get(name):
                shared = {key: tree for key, tree in state.collections.items() if key == FROZEN and step is self}
                own = {"params": weights["params"], "collections": {**shared, **weights["collections"]}}
                frozen_preds[name] = step.forward(state.replace(**own, frozen_models={}), batch, train=False).preds
        return context.replace(frozen_preds=frozen_preds)

    @functools.cached_property
    def all_frozen_models(self) -> dict[str, FrozenModel]:
        """The `frozen_models`, and those that the losses ask for under other names."""
        models = {name: FrozenModel.of(model) for name, model in self.frozen_models.items()}
        for loss in self.aux.losses.values():
            for name, model in loss.frozen_models().items():
                if name not in self.frozen_models and models.setdefault(name, asked := FrozenModel.of(model)) != asked:
                    raise ConfigError(f"two losses ask for different frozen models under the name {name!r}.")
        return models

    def for_frozen_model(self, frozen: FrozenModel) -> "TrainStep":
        """Returns a step whose `init` and `forward` load and run `frozen`, on this step's mesh and in its precision."""
        if frozen.is_initial_model:
            return self
        shared = {name: getattr(self, name) for name in ("rng_streams", "sharding", "precision", "deterministic")}
        step = TrainStep(model=frozen.module(self.model), **shared)
        return dataclasses.replace(step, init_transform=inherit(frozen.init_transform or InitTransform(), step))

    @functools.cached_property
    def frozen_steps(self) -> dict[str, "TrainStep"]:
        """The step that loads and runs each frozen model."""
        steps = {name: self.for_frozen_model(frozen) for name, frozen in self.all_frozen_models.items()}
        return {name: step if step is self else dataclasses.replace(step, freeze=["*"]) for name, step in steps.items()}

    @contextlib.contextmanager
    def computing(self, state: TrainState) -> Iterator[None]:
        """Tells a model that is applied inside about the mesh, and about the memory that is free beside `state`."""
        frozen = state.collections.get(FROZEN, {})
        # The sum of the gradients; one microbatch's gradients and the weights, both in the type of the computation.
        in_use = self.sharding.bytes_per_device((state, {"sum": state.params, "in a pass": state.params}))
        sizes = [count_parameters(tree) for tree in (frozen, state.params)]
        spare = _MOST_MEMORY_PLANNED * devices.current().memory_bytes - in_use
        with self._products(), self.sharding.placing(spare_bytes=spare, frozen_share=sizes[0] / max(1, sum(sizes))):
            yield

    @functools.cached_property
    def compiler_options(self) -> dict[str, Any]:
        """The XLA options with which this step and its forward passes are compiled."""
        return compiler_options(deterministic=self.deterministic)

    def holds_narrow(self, path: str) -> bool:
        """Returns whether the parameter at `path` is frozen and can be held in 16 bits without losing digits."""
        hooks, precision = hooks_of(self.model), resolve_precision(self.precision)
        if precision == "float32" or self.init_transform != InitTransform():  # A transform may give any values.
            return False
        return (hooks.is_frozen(path) or trees.matches(path, self.freeze)) and hooks.is_exact_in(path, precision)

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
        if not skip_optimizer and not hasattr(self.optimizer, "init"):
            kind = type(self.optimizer).__name__
            raise ConfigError(f"optimizer must be an optax transformation, such as optax.adam(1e-3), not a {kind}.")

        def start(params: Tree) -> TrainState:
            opt_state = None if skip_optimizer else self.optimizer.init(params)
            ema = None if skip_optimizer or self.ema_decay is None else jax.tree.map(jnp.copy, params)
            state = TrainState(jnp.int32(0), {}, {}, opt_state, guard=GuardState.start(self._scaler.scale), ema=ema)
            return self.sharding.constrain_state(state)

        create = jax.jit(lambda: self._create_variables(elem_spec, model_method))
        shapes = initialize.placed_shapes(jax.eval_shape(create), self.sharding)
        hooks = hooks_of(self.model)  # Only now are the submodules known.
        transforms = [] if skip_transforms else [hooks.initial_weights(), self.init_transform]
        variables = initialize.materialize(create, shapes, Chain(transforms))
        params, collections = initialize.split_off_frozen(variables, hooks, self.freeze)
        if not params and FROZEN in collections and not skip_optimizer:
            raise ConfigError("freeze: every parameter is frozen, so there is nothing to train.")
        if quantized_in(params) and not skip_optimizer:
            raise ConfigError("model.quantize needs model.lora_rank, because quantized weights can't be trained.")
        state = jax.jit(start)(params).replace(params=params, collections=collections)
        names = () if skip_optimizer else self.frozen_steps
        frozen = {name: self._frozen_weights(name, state, elem_spec, skip_transforms) for name in names}
        return state.replace(frozen_models=frozen)

    def _frozen_weights(self, name: str, state: TrainState, elem_spec: Tree, skip_transforms: bool) -> Tree:
        """A frozen model's variables, with its parameters in the type of the computation."""
        dtype = resolve_precision(self.precision)
        if (step := self.frozen_steps[name]) is self:  # It shares the weights that are frozen anyway.
            others = {key: tree for key, tree in state.collections.items() if key != FROZEN}
            params, others = jax.tree.map(jnp.copy, (trees.cast_floats(state.params, dtype), others))
        else:
            try:
                others = dict(step.init(elem_spec, skip_transforms=skip_transforms, skip_optimizer=True).collections)
            except UserError as error:
                raise type(error)(f"the frozen model {name!r}: {error}") from None
            params = trees.cast_floats(others.pop(FROZEN, {}), dtype)
        weights = {"params": params, "collections": others}
        return jax.device_put(weights, self.sharding.of_state(weights))

    def _create_variables(self, elem_spec: Tree, method: str | None = None) -> Tree:
        """Random variables with any adapters, each in the type that it is held in."""

        def held(path: Any, leaf: jax.Array) -> jax.Array:
            is_narrow = self.holds_narrow(trees.path_name(path))
            return trees.cast_floats(leaf, resolve_precision(self.precision)) if is_narrow else leaf

        batch = jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), sample_of(elem_spec)
        )
        rngs = self.rng_streams.keys("init")
        variables = calling.create_variables(self.model, batch, rngs, method)
        params = hooks_of(self.model).extend_params(variables["params"], rngs["params"])
        return variables | {"params": jax.tree.map_with_path(held, params)}

    def step(
        self,
        state: TrainState,
        batch: Tree,
        *,
        return_losses: bool = False,
        return_metrics: bool = False,
        return_summaries: bool = False,
        checkify_error_categories: Collection[Any] = frozenset(),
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
        nested = isinstance(state.step, jax.core.Tracer)  # Only the outermost `jit` can have compiler options.
        return self._jitted_steps[nested](state, batch, wanted, frozenset(checkify_error_categories))

    @functools.cached_property
    def _jitted_steps(self) -> dict[bool, Any]:
        def train_step(state: TrainState, batch: Tree, wanted: tuple[bool, bool, bool], checks: frozenset[Any]) -> Any:
            step = functools.partial(self._guarded_step, *wanted)
            if not checks:
                return step(state, batch)
            with placement.checking():
                error, (state, aux) = checkify.checkify(step, errors=checks)(state, batch)
            return state, aux.replace(error=error)

        jit = functools.partial(jax.jit, train_step, static_argnums=(2, 3), donate_argnums=0)
        return {False: jit(compiler_options=self.compiler_options), True: jit()}

    def _guarded_step(
        self, losses: bool, metrics: bool, summaries: bool, state: TrainState, batch: Tree
    ) -> tuple[TrainState, AuxiliariesState]:
        with self._products():
            updated, context = self._step(state, batch)
        context = self.aux.update_context(context if context.step is not None else context.replace(step=state.step))
        finite = guard.all_finite(context.loss_total, updated.params if context.grads is None else context.grads)
        if context.wrt is not None:  # The context describes only the last part of the update.
            finite &= jnp.isfinite(optax.tree.norm(updated.params))
        if self.ema_decay is not None:
            # The correction leaves the initial weights out, so that a short run's average is not just those.
            rate = (1 - self.ema_decay) / (1 - self.ema_decay ** (state.step - state.guard.skipped + 1))
            updated = updated.replace(ema=optax.incremental_update(updated.params, state.ema, rate))
        if self.skip_nonfinite:
            updated = guard.select(finite, updated, state)
        record = state.guard.after(finite, ~finite & self.skip_nonfinite, self._scaler)
        updated = self.sharding.constrain_state(updated.replace(step=state.step + 1, guard=record))
        aux = self.aux.states(context, losses=losses, metrics=metrics, summaries=summaries).replace(guard=record)
        return updated, jax.lax.with_sharding_constraint(aux, self.sharding.replicated)

    def _products(self) -> contextlib.AbstractContextManager[None]:
        """Unless they are told otherwise, GPUs round the factors of a float32 product to TF32, and TPUs to bfloat16."""
        exact = resolve_precision(self.precision) == "float32" and jax.config.jax_default_matmul_precision is None
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()

    @property
    def _scaler(self) -> StaticLossScale:
        if self.loss_scale is not None:
            return self.loss_scale
        return DynamicLossScale() if resolve_precision(self.precision) == "float16" else StaticLossScale()


def _split_params(state: TrainState, wrt: Sequence[str]) -> tuple[Tree, Tree]:
    """The trained parameters that the patterns match, and the rest."""
    field = "compute_gradients(wrt=...)"
    if isinstance(wrt, str) or not wrt:
        raise ConfigError(f"{field} needs a list with at least one pattern, not {wrt!r}.")
    initialize.check_patterns(field, wrt, state.all_params)
    for pattern in wrt:
        if not any(trees.matches(path, [pattern]) for path in trees.flatten(state.params)):
            raise ConfigError(f"{field}: {pattern!r} matches only frozen parameters, which have no gradient.")
    return trees.partition(state.params, lambda path: trees.matches(path, wrt))
