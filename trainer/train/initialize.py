"""Makes a model's initial variables, each directly in its shards, and only if nothing will overwrite it."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN
from trainer.core.quantized import quantized_in
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.models.binding import BoundModel
from trainer.models.protocol import Variables
from trainer.train.rng import RngStreams
from trainer.train.sharding import ShardingStrategy


@dataclasses.dataclass(frozen=True)
class Initializer:
    """What decides a step's initial weights. `dtype` is the type of the computation."""

    model: BoundModel
    rng_streams: RngStreams
    sharding: ShardingStrategy
    init_transform: InitTransform
    freeze: Sequence[str]
    dtype: str

    def variables(self, *, skip_transforms: bool) -> tuple[Tree, Variables]:
        """The parameters to train, and the collections, which have the other parameters among them."""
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

    def holds_narrow(self, path: str) -> bool:
        """Whether the parameter at `path` is frozen and can be held in 16 bits without losing digits."""
        if self.dtype == "float32" or self.init_transform != InitTransform():  # A transform may give any values.
            return False
        return self._is_frozen(path) and self.model.weights.is_exact_in(path, self.dtype)

    def _is_frozen(self, path: str) -> bool:
        return self.model.weights.is_frozen(path) or trees.matches(path, self.freeze)

    def _random_variables(self) -> Variables:
        """With any adapters, and each in the type that it is held in."""

        def held(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            return trees.cast_floats(leaf, self.dtype) if self.holds_narrow(trees.path_name(path)) else leaf

        assert self.model.create_variables is not None
        rngs = self.rng_streams.keys("init")
        variables = self.model.create_variables(rngs)
        params = self.model.weights.extend_params(variables["params"], rngs["params"])
        return variables | {"params": jax.tree.map_with_path(held, params)}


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


def placed_shapes(tree: Tree, sharding: ShardingStrategy) -> Tree:
    """The shapes of a state or of variables, each with the sharding it should have."""
    return jax.tree.map(
        lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), tree, sharding.of_state(tree)
    )


def check_trainable(optimizer: object, params: Tree, collections: Variables) -> None:
    """Raises unless the optimizer can train `params`."""
    if not hasattr(optimizer, "init"):
        kind = type(optimizer).__name__
        raise ConfigError(f"optimizer must be an optax transformation, such as optax.adam(1e-3), not a {kind}.")
    if not params and FROZEN in collections:
        raise ConfigError("freeze: every parameter is frozen, so there is nothing to train.")
    if quantized_in(params):
        raise ConfigError("model.quantize needs model.lora_rank, because quantized weights can't be trained.")


def check_patterns(field: str, patterns: Sequence[str], params: Tree) -> None:
    """Raises for a pattern that matches no parameter."""
    paths = list(trees.flatten(params))
    for pattern in patterns:
        if not any(trees.matches(path, [pattern]) for path in paths):
            raise ConfigError(f"{field}: {pattern!r} matches no parameter. {suggest(pattern, trees.subtrees(paths))}")
