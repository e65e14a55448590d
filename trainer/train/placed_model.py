"""A model on a mesh: how its initial variables are made, and how it runs. A step has one for each of its models."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.from_root import inherit
from trainer.core.quantized import quantized_in
from trainer.core.trees import Arrays, Params, Tree
from trainer.data.model_columns import ModelColumn
from trainer.errors import ConfigError, blaming, suggest
from trainer.models.binding import BoundModel, as_bound, bind
from trainer.models.frozen import FrozenModel
from trainer.models.protocol import Variables
from trainer.system import devices
from trainer.train.computing import Precision, computing, resolve_precision
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy, placed_shapes
from trainer.train.state import TrainState

_ENCODED = "encoded_images"


@dataclasses.dataclass(frozen=True, eq=False)
class PlacedModel:
    """A model with the fields of a `TrainStep` that decide its weights and its forward pass."""

    model: BoundModel
    sharding: ShardingStrategy
    rng_streams: RngStreams
    precision: Precision | None
    init_transform: InitTransform
    freeze: Sequence[str]

    @property
    def dtype(self) -> Precision:
        return resolve_precision(self.precision)

    def bound_to(self, microbatch: Arrays, method: str | None = None) -> Self:
        """With the model bound to these inputs, and with the sharding rules of all its parts."""
        model = self.model
        if not model.is_bound_to(microbatch, method):
            model = bind(model.module, microbatch, jax.eval_shape(lambda: self.rng_streams.keys("init")), method)
        if self.sharding.model is model:
            return self
        return dataclasses.replace(self, model=model, sharding=dataclasses.replace(self.sharding, model=model))

    def replaced_by(self, frozen: FrozenModel) -> "PlacedModel":
        """Another model on the same mesh, in the same precision and bound to the same inputs."""
        module = frozen.module(self.model.module)
        transform = inherit(frozen.init_transform or InitTransform(), types.SimpleNamespace(model=module))
        sharding = dataclasses.replace(self.sharding, model=module)
        other = PlacedModel(as_bound(module), sharding, self.rng_streams, self.precision, transform, freeze=())
        return other if self.model.microbatch is None else other.bound_to(self.model.microbatch)

    def call(
        self, state: TrainState, batch: Arrays, *, train: bool, microbatch: ArrayLike = 0, keys: Iterable[str] = ()
    ) -> Context:
        """Runs the model on one microbatch. `keys` will be read from the result."""
        context = Context(step=state.step, batch=batch, params=state.params, collections=state.collections)
        with computing(self.sharding, self.precision, state):
            rngs = self.rng_streams.keys("train" if train else "eval", state.step, microbatch)
            return self.model.call(context, train=train, rngs=rngs, dtype=self.dtype, keys=keys)

    def variables(self, *, skip_transforms: bool) -> tuple[Params, Variables]:
        """The parameters to train, and the collections, which have the other parameters among them.

        Each is made directly in its shards, and only if no transform will overwrite it.
        """
        create = jax.jit(self._random_variables)
        shapes = placed_shapes(jax.eval_shape(create), self.sharding)
        transforms = [] if skip_transforms else [self.model.weights.initial_weights(), self.init_transform]
        collections = _materialize(create, shapes, Chain(transforms))
        params = collections.pop("params")
        check_patterns("freeze", self.freeze, params)
        frozen, trained = trees.partition(params, self._is_frozen)
        if frozen:
            collections[FROZEN] = frozen
        return trained, collections

    def narrow_dtype(self, path: str) -> str | None:
        """The 16-bit type in which the parameter at `path` is held, if it is frozen and loses no digits in one."""
        if not self._is_frozen(path) or self.init_transform != InitTransform():  # A transform may give any values.
            return None
        weights = self.model.weights
        # A layer widens its own weights as it uses them. Beside them, the adapters tell it the type to compute in.
        takes_any = weights.is_frozen(path) and not devices.current().widens_in_memory
        dtypes = (dtype for dtype in ("bfloat16", "float16") if takes_any or dtype == self.dtype)
        return next((dtype for dtype in dtypes if weights.is_exact_in(path, dtype)), None)

    def _is_frozen(self, path: str) -> bool:
        return self.model.weights.is_frozen(path) or trees.matches(path, self.freeze)

    def _random_variables(self) -> Variables:
        """With any adapters, and each in the type that it is held in."""

        def held(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            dtype = self.narrow_dtype(trees.path_name(path))
            return trees.cast_floats(leaf, dtype) if dtype else leaf

        assert self.model.create_variables is not None
        rngs = self.rng_streams.keys("init")
        variables = self.model.create_variables(rngs)
        params = self.model.weights.extend_params(variables["params"], rngs["params"])
        return variables | {"params": jax.tree.map_with_path(held, params)}


@dataclasses.dataclass(frozen=True, eq=False)
class FrozenModels:
    """The models that run beside the `trained` one, by name. Their weights are in `state.frozen_models`.

    Each of the `columns` is read from the model of its name.
    """

    trained: PlacedModel
    models: Mapping[str, FrozenModel]
    columns: Mapping[str, ModelColumn]

    def initial_weights(self, state: TrainState, *, skip_transforms: bool) -> dict[str, Tree]:
        """Each model's variables, with its parameters in the type of the computation. `state` is the initial one."""
        weights, dtype = {}, self.trained.dtype
        for name in self.models:
            if name in self._others:
                with _blaming(name):
                    _, collections = self._others[name].variables(skip_transforms=skip_transforms)
                params = trees.cast_floats(collections.pop(FROZEN, {}), dtype)
            else:  # The initial model shares the weights that are frozen anyway.
                collections = {key: tree for key, tree in state.collections.items() if key != FROZEN}
                params, collections = jax.tree.map(jnp.copy, (trees.cast_floats(state.params, dtype), collections))
            variables = {"params": params, "collections": collections}
            weights[name] = jax.device_put(variables, self.trained.sharding.of_state(variables))
        return weights

    def added_to(self, context: Context, state: TrainState, forward: Callable[..., Context]) -> Context:
        """Adds the `preds` of each model with weights in `state`. The initial one runs through the step's `forward`."""
        preds, batch = {}, context.batch
        for name in self.models:
            if not state.frozen_models or name not in state.frozen_models:
                continue
            weights = state.frozen_models[name]
            collections = dict(weights["collections"])
            if name not in self._others and FROZEN in state.collections:
                collections[FROZEN] = state.collections[FROZEN]
            frozen_state = state.replace(params=weights["params"], collections=collections, frozen_models={})
            if name in self._others:
                preds[name] = self._others[name].call(frozen_state, _with_encoded(batch, None), train=False).preds
            else:
                encoded = getattr(context.preds, _ENCODED, None)
                preds[name] = forward(frozen_state, _with_encoded(batch, encoded), train=False).preds
        for name, column in self.columns.items():
            if name in preds and name not in batch:
                batch = {**batch, name: column.read(preds[name], batch)}
        return context.replace(batch=batch, frozen_preds=preds)

    def check_pipeline(self, pipeline: object) -> None:
        """Raises unless every model can read the examples of this pipeline."""
        for name, other in self._others.items():
            if self.models[name].model is not None:
                with _blaming(name):
                    for part in other.model.parts:
                        part.module.check_as_frozen(pipeline)

    @functools.cached_property
    def _others(self) -> dict[str, PlacedModel]:
        """Those that are not the trained model as it was before the first update."""
        others = {}
        for name, frozen in self.models.items():
            if not frozen.is_initial_model:
                with _blaming(name):
                    others[name] = dataclasses.replace(self.trained.replaced_by(frozen), freeze=["*"])
        return others


def _with_encoded(batch: Arrays, encoded: jax.Array | None) -> Arrays:
    """The initial model has the same frozen image encoder as the trained one, and any other model has its own."""
    if encoded is not None:
        return {**batch, _ENCODED: encoded}
    if isinstance(batch, Mapping) and _ENCODED in batch:
        return {name: column for name, column in batch.items() if name != _ENCODED}
    return batch


def _blaming(name: str) -> contextlib.AbstractContextManager[None]:
    return blaming(f"the frozen model {name!r}")


def _materialize(create: Callable[[], Variables], shapes: Variables, transform: InitTransform) -> Variables:
    """Applies `transform` to what `create` makes, whose shapes and shardings are `shapes`."""
    overwritten = transform.overwrites(shapes)
    wanted = {name: shape.sharding for name, shape in trees.named_leaves(shapes).items() if name not in overwritten}

    def create_wanted() -> dict[str, jax.Array]:
        return {name: leaf for name, leaf in trees.named_leaves(create()).items() if name in wanted}

    made = jax.jit(create_wanted, out_shardings=wanted)() if wanted else {}
    variables = jax.tree.map_with_path(lambda path, shape: made.get(trees.path_name(path), shape), shapes)
    variables = transform.transform(variables)
    if not all(jnp.issubdtype(each.codes.dtype, jnp.integer) for each in quantized_in(variables)):
        raise ConfigError(
            "init_transform computes with the integer codes of weights that model.quantize has quantized."
        )
    results = trees.named_leaves(variables)
    del variables  # So that `place` holds the last reference to what it converts.
    if odd := sorted(results.keys() ^ trees.named_leaves(shapes).keys()):
        raise ConfigError(f"init_transform must keep the model's variables, but it added or removed {odd[0]}.")

    def place(path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct) -> jax.Array:
        name = trees.path_name(path)
        value = results.pop(name)
        if isinstance(value, jax.ShapeDtypeStruct) or value.shape != shape.shape:
            raise ConfigError(f"init_transform gave no array of shape {shape.shape} for {name}.")
        # Steps donate the state, so an array that the user's transform may still hold has to be copied.
        ours = name in overwritten or value is made.get(name)
        return jax.device_put(value.astype(shape.dtype), shape.sharding, may_alias=ours)

    return jax.tree.map_with_path(place, shapes)


def check_trainable(optimizer: object, params: Params, collections: Variables) -> None:
    """Raises unless the optimizer can train `params`."""
    if not hasattr(optimizer, "init"):
        kind = type(optimizer).__name__
        raise ConfigError(f"optimizer must be an optax transformation, such as optax.adam(1e-3), not a {kind}.")
    if not params and FROZEN in collections:
        raise ConfigError("freeze: every parameter is frozen, so there is nothing to train.")
    if quantized_in(params):
        raise ConfigError("model.quantize needs model.lora_rank, because quantized weights can't be trained.")


def check_patterns(field: str, patterns: Sequence[str], params: Params) -> None:
    """Raises for a pattern that matches no parameter."""
    paths = list(trees.flatten(params))
    for pattern in patterns:
        if not any(trees.matches(path, [pattern]) for path in paths):
            raise ConfigError(f"{field}: {pattern!r} matches no parameter. {suggest(pattern, trees.subtrees(paths))}")
