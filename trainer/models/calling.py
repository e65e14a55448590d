"""Runs any model on a `Context`: finds its inputs by their keys, and casts them and its weights to the precision."""

from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.keys import gather
from trainer.core.quantized import is_lazy
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.models.linen import Linen
from trainer.models.protocol import AnyModel, Inputs, Model, Rngs, Variables


def as_model(model: AnyModel) -> Model:
    """Puts what a user gave as a model behind the `Model` protocol."""
    if isinstance(model, nn.Module):
        return Linen(model)
    cls = model if isinstance(model, type) else type(model)
    if issubclass(cls, nnx.Module):
        raise ConfigError(
            f"model: {cls.__name__} is an NNX module, which the trainer has to build itself. "
            f"Write trainer.models.Nnx({cls.__name__}, ...) with its arguments by name, and without rngs."
        )
    if isinstance(model, type):
        raise ConfigError(f"model: {cls.__name__} is a class. Call it to get a model: {cls.__name__}(...).")
    if not isinstance(model, Model):
        raise ConfigError(f"model: expected a linen module or a trainer.models.Nnx, got a {cls.__name__}.")
    return model


def create_variables(model: AnyModel, batch: Tree, rngs: Rngs, method: str | None = None) -> Variables:
    """Returns random variables. From then on, `hooks_of(model)` includes the hooks of its submodules."""
    model = as_model(model)
    return {"params": {}, **model.create_variables(_inputs(model, Context(step=0, batch=batch)), rngs, method)}


def call_model(
    model: AnyModel, context: Context, *, train: bool, rngs: Rngs, dtype: str, keys: Iterable[str]
) -> Context:
    """Returns `context` with `preds`, `interms` and the updated `collections`. `keys` will be read from it."""
    model, collections = as_model(model), dict(context.collections)
    # Frozen weights that are stored narrower stay so: widening them all at once would undo the saving.
    frozen = jax.tree.map(
        lambda leaf: leaf if leaf.dtype.itemsize < jnp.dtype(dtype).itemsize else trees.cast_floats(leaf, dtype),
        collections.pop(FROZEN, {}),
        is_leaf=is_lazy,
    )
    preds, written = model.call(
        {"params": trees.merge(frozen, trees.cast_floats(context.params, dtype)), **collections},
        trees.cast_floats(_inputs(model, context), dtype),
        train=train,
        rngs=rngs,
        interms=[key for key in keys if key.startswith("interms")],
    )
    updated = {
        name: jax.tree.map(lambda new, old: new.astype(old.dtype), written.pop(name), tree)
        for name, tree in collections.items()
    }
    interms = {**written.pop("intermediates", {}), **written}
    return context.replace(preds=preds, interms=interms, collections={**context.collections, **updated})


def _inputs(model: Model, context: Context) -> Inputs:
    keys = model.input_keys()
    return Inputs((), gather(context, keys, "model")) if keys else Inputs((context.batch,), {})
