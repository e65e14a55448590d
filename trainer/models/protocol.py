"""Calls any linen module: finds its inputs by their keys and tells it whether it is training."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.keys import gather, keys_of
from trainer.core.trees import Tree

# The names under which modules take their mode, and the value of each in training.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def create_variables(model: nn.Module, batch: Tree, rngs: Mapping[str, jax.Array], method: str | None) -> Tree:
    """Random variables, without what the module merely sows."""
    args, kwargs = _arguments(model, Context(step=0, batch=batch), method, train=True)
    variables = nn.meta.unbox(model.init(dict(rngs), *args, method=method, **kwargs))
    kept = {name: tree for name, tree in variables.items() if not _is_sown(tree)}
    return {"params": {}, **kept}


def call_model(
    model: nn.Module, context: Context, *, train: bool, rngs: Mapping[str, Any], dtype: Any, keys: Iterable[str]
) -> Context:
    """`context` with the model's `preds`, `interms` and updated `collections`. `keys` will be read from it."""
    collections = dict(context.collections)
    # Frozen weights that are stored narrower stay so: widening them all at once would undo the saving.
    frozen = jax.tree.map(
        lambda leaf: leaf if leaf.dtype.itemsize < jnp.dtype(dtype).itemsize else trees.cast_floats(leaf, dtype),
        collections.pop(FROZEN, {}),
    )
    params = trees.merge(frozen, trees.cast_floats(context.params, dtype))
    args, kwargs = trees.cast_floats(_arguments(model, context, None, train=train), dtype)
    preds, written = model.apply(
        {"params": params, **collections},
        *args,
        rngs=dict(rngs),
        mutable=nn.DenyList("params"),
        capture_intermediates=any(key.startswith("interms") and "__call__" in key for key in keys),
        **kwargs,
    )
    written = dict(written)
    updated = {
        name: jax.tree.map(lambda new, old: new.astype(old.dtype), written.pop(name), tree)
        for name, tree in collections.items()
    }
    interms = {**written.pop("intermediates", {}), **written}
    return context.replace(preds=preds, interms=interms, collections={**context.collections, **updated})


def _arguments(model: nn.Module, context: Context, method: str | None, *, train: bool) -> tuple[Any, dict[str, Any]]:
    parameters = inspect.signature(getattr(type(model), method or "__call__")).parameters
    kwargs = {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in parameters}
    if not (keys := keys_of(model)):
        return (context.batch,), kwargs
    if method and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keys = {name: key for name, key in keys.items() if name in parameters}
    return (), kwargs | gather(context, keys, "model")


def _is_sown(collection: Tree) -> bool:
    return all(type(leaf) is tuple for leaf in trees.flatten(collection).values())
