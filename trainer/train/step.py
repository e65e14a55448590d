"""One optimizer update."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.from_root import from_root
from trainer.core.microbatches import sample_of
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.models import protocol
from trainer.models.hooks import hooks_of
from trainer.system import devices, placement
from trainer.train import guard, initialize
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
class TrainStep:
    """Initializes the state and updates it. Each field defaults to the `Trainer`'s of that name.

    For an update of your own, override `_step` and build it from `compute_gradients` and `apply_gradients`. Packing,
    accumulation, sharding, loss scaling and the finiteness guard then come with it.
    """

    model: nn.Module = from_root("model")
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

    def _step(self, state: TrainState, batch: Tree) -> tuple[TrainState, Context]:
        """The update itself, given all of its examples."""
        return self.apply_gradients(state, self.compute_gradients(state, batch))

    def compute_gradients(self, state: TrainState, batch: Tree) -> Context:
        """A context with the unscaled `grads` of the whole update's loss at `state.params`, and its merged states."""
        if not self.aux.all_losses:
            raise ConfigError("train_losses is empty, so there is nothing to minimize.")

        scale = self._scaler.current(state.guard.loss_scale)

        def run(params: Tree, mutable: Tree, microbatch: Tree, number: jax.Array) -> tuple[Tree, Tree, Tree]:
            now = state.replace(params=params, collections={**state.collections, **mutable})
            seen = self.aux.observe(self.forward(now, microbatch, train=True, microbatch=number))
            updated = {name: seen.collections[name] for name in mutable}
            return seen.loss_states, (seen.metric_states, seen.summary_states), updated

        def scaled_loss(loss_states: Tree) -> jax.Array:
            return self.aux.total(loss_states, state.step) * scale

        mutable = {name: tree for name, tree in state.collections.items() if name != FROZEN}
        with self.sharding.placing():
            separately = not mutable and self.sharding.has_separate_replicas(batch)
            over_microbatches = accumulate_in_replicas if separately else accumulate
            grads, losses, (metrics, summaries), mutable = over_microbatches(
                run, scaled_loss, state.params, mutable, batch
            )
        # The compiler drops this forward pass unless something reads its `preds`, or shares it if it is the only one.
        return self.forward(state, sample_of(batch), train=True).replace(
            batch=batch,
            collections={**state.collections, **mutable},
            loss_states=losses,
            loss_total=self.aux.total(losses, state.step),
            grads=self.sharding.constrain_state(jax.tree.map(lambda grad: grad / scale, grads)),
            metric_states=metrics,
            summary_states=summaries,
        )

    def apply_gradients(self, state: TrainState, context: Context) -> tuple[TrainState, Context]:
        """The state after the optimizer has applied `context.grads`, and the context with its `updates`."""
        updates, opt_state = self.optimizer.update(context.grads, state.opt_state, state.params)
        state = state.replace(
            step=state.step + 1,
            params=optax.apply_updates(state.params, updates),
            collections=state.collections if context.collections is None else context.collections,
            opt_state=opt_state,
        )
        return state, context.replace(updates=updates, opt_state=opt_state)

    def forward(self, state: TrainState, batch: Tree, *, train: bool, microbatch: Any = 0) -> Context:
        """The model's `preds` for one microbatch. Training, evaluation and reference scoring all come through here."""
        batch = self.sharding.constrain_batch(batch)
        with self.computing(state):
            return protocol.call_model(
                self.model,
                Context(step=state.step, batch=batch, params=state.params, collections=state.collections),
                train=train,
                rngs=self.rng_streams.keys("train" if train else "eval", state.step, microbatch),
                dtype=resolve_precision(self.precision),
                keys=self.aux.wanted_keys,
            )

    @contextlib.contextmanager
    def computing(self, state: TrainState) -> Iterator[None]:
        """Where the model is applied: it learns of the mesh, and of the memory that is free beside this state."""
        frozen = state.collections.get(FROZEN, {})
        # The sum of the gradients; one microbatch's gradients and the weights, both in the type of the computation.
        in_use = self.sharding.bytes_per_device((state, {"sum": state.params, "in a pass": state.params}))
        sizes = [sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in (frozen, state.params)]
        spare = _MOST_MEMORY_PLANNED * devices.current().memory_bytes - in_use
        with self._products(), self.sharding.placing(spare_bytes=spare, frozen_share=sizes[0] / max(1, sum(sizes))):
            yield

    @functools.cached_property
    def compiler_options(self) -> dict[str, Any]:
        """What the trainer compiles this step and its forward passes with."""
        return compiler_options(deterministic=self.deterministic)

    def holds_narrow(self, path: str) -> bool:
        """Whether a frozen parameter is held in the 16-bit type of the computation, because that loses nothing."""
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
        """The state before the first update.

        Args:
            elem_spec: A batch, or just its shapes.
            model_method: The method to initialize the model through, instead of `__call__`.
            skip_transforms: Leave the weights random: load no pretrained ones and run no `init_transform`.
            skip_optimizer: Leave `opt_state` as `None`.
        """
        hooks = hooks_of(self.model)

        def create() -> Tree:
            batch = jax.tree.map(
                lambda leaf: jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), sample_of(elem_spec)
            )
            rngs = self.rng_streams.keys("init")
            variables = protocol.create_variables(self.model, batch, rngs, model_method)
            params = jax.tree.map_with_path(held, hooks.extend_params(variables["params"], rngs["params"]))
            return variables | {"params": params}

        def held(path: Any, leaf: jax.Array) -> jax.Array:
            return leaf.astype(resolve_precision(self.precision)) if self.holds_narrow(trees.path_name(path)) else leaf

        def start(params: Tree) -> TrainState:
            opt_state = None if skip_optimizer else self.optimizer.init(params)
            ema = None if skip_optimizer or self.ema_decay is None else jax.tree.map(jnp.copy, params)
            state = TrainState(jnp.int32(0), {}, {}, opt_state, guard=GuardState.start(self._scaler.scale), ema=ema)
            return self.sharding.constrain_state(state)

        transforms = [] if skip_transforms else [hooks.initial_weights(), self.init_transform]
        variables = initialize.materialize(create, Chain(transforms), self.sharding)
        params, collections = initialize.split_off_frozen(variables, hooks, self.freeze)
        return jax.jit(start)(params).replace(params=params, collections=collections)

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
        """`_step`, guarded and jitted. It donates `state`: use the returned one from then on."""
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
