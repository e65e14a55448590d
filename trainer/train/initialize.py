"""Makes a model's initial variables, each directly in its shards, and only if nothing will overwrite it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from trainer.checkpoints.init_transform import InitTransform
from trainer.core import trees
from trainer.core.context import FROZEN
from trainer.core.quantized import quantized_in
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.models.hooks import ModelHooks
from trainer.train.sharding import ShardingStrategy


def materialize(create: Callable[[], Tree], shapes: Tree, transform: InitTransform) -> Tree:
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

    def place(path: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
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


def split_off_frozen(variables: Tree, hooks: ModelHooks, patterns: Sequence[str]) -> tuple[Tree, dict[str, Tree]]:
    """The parameters to train, and the collections with the other parameters among them."""
    collections = dict(variables)
    params = collections.pop("params")
    check_patterns("freeze", patterns, params)
    frozen, trained = trees.partition(params, lambda path: hooks.is_frozen(path) or trees.matches(path, patterns))
    return trained, collections | ({FROZEN: frozen} if frozen else {})


def check_patterns(field: str, patterns: Sequence[str], params: Tree) -> None:
    """Raises for a pattern that matches no parameter."""
    paths = list(trees.flatten(params))
    for pattern in patterns:
        if not any(trees.matches(path, [pattern]) for path in paths):
            raise ConfigError(f"{field}: {pattern!r} matches no parameter. {suggest(pattern, trees.subtrees(paths))}")
