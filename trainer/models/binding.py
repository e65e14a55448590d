"""A model bound to its inputs: its parts are known, and it can be initialized and run on a `Context`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.core import trees
from trainer.core.context import FROZEN, Context
from trainer.core.keys import gather
from trainer.core.quantized import is_lazy
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.losses.base import Loss
from trainer.models.hooks import CostHooks, ExportHooks, ModelHooks, WeightHooks
from trainer.models.linen import Linen
from trainer.models.nnx import Nnx, is_nnx_class
from trainer.models.parts import (
    ExportOfParts,
    Part,
    WeightsOfParts,
    find_submodules,
    losses_of,
    recording_calls,
    source_of,
)
from trainer.models.pretrained import Pretrained
from trainer.models.protocol import AnyModel, Inputs, Model, Rngs, Variables


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BoundModel:
    """A model with its parts, whose hooks it combines. `bind` makes one.

    Attributes:
        module: What the user gave as the model.
        parts: The outermost module, and then the submodules that have hooks, each before those inside it.
        microbatch: The shapes that it is bound to. This and the fields below are `None` if it is from `as_bound`.
        method: The method that it is initialized through, if that is not `__call__`.
        create_variables: Returns random variables. It is compiled, and has been traced already.
    """

    module: AnyModel
    parts: tuple[Part, ...]
    microbatch: Tree = None
    method: str | None = None
    create_variables: Callable[[Rngs], Variables] | None = None

    def is_bound_to(self, microbatch: Tree, method: str | None) -> bool:
        """Whether `bind` would give the same again for these inputs."""
        same_shapes = jax.tree.flatten(self.microbatch) == jax.tree.flatten(_shapes_of(microbatch))
        return self.create_variables is not None and same_shapes and method == self.method

    @functools.cached_property
    def weights(self) -> WeightHooks:
        return WeightsOfParts(self.parts)

    @functools.cached_property
    def exporter(self) -> ExportHooks:
        return ExportOfParts(self.parts)

    @property
    def cost(self) -> CostHooks:
        return self.parts[0].module

    def own_losses(self) -> dict[str, Loss]:
        """The losses of all parts, with keys into the context of the whole model."""
        outermost, *submodules = self.parts
        return {**losses_of(submodules), **outermost.module.own_losses()}

    def check_pipeline(self, pipeline: object) -> None:
        """Raises unless every part can be trained on this pipeline."""
        for part in self.parts[1:]:
            if (source := source_of(part.module)) and getattr(pipeline, "tokenizer", source) is None:
                raise ConfigError(
                    f"the model holds the pretrained {source} at {part.name}, but the data would be read as bytes. "
                    f"Set tokenizer={source!r} on the pipeline, or give the model a field `pretrained` with that name."
                )
            for name, loss in part.module.own_losses().items():
                if part.read_by(loss) is part and not part.calls:
                    raise ConfigError(f"{part.name} has the loss {name}, so the model must run it through __call__.")
        for part in self.parts:
            part.module.check_pipeline(pipeline)

    def check_loaded(self, pipeline: object) -> None:
        """Makes the checks that need the weights of pretrained parts, which `check_pipeline` doesn't download."""
        for part in self.parts:
            if isinstance(part.module, Pretrained):
                part.module.check_chat_tokens(pipeline)

    def call(self, context: Context, *, train: bool, rngs: Rngs, dtype: str, keys: Iterable[str]) -> Context:
        """Runs the model in `dtype`. Returns `context` with `preds`, `interms` and the updated `collections`.

        `keys` are those that will be read from the result.
        """
        model, collections = as_model(self.module), dict(context.collections)

        def cast_frozen(leaf: jax.Array) -> jax.Array:
            # Frozen weights that are stored narrower stay so: widening them all at once would undo the saving.
            return leaf if leaf.dtype.itemsize < jnp.dtype(dtype).itemsize else trees.cast_floats(leaf, dtype)

        frozen = jax.tree.map(cast_frozen, collections.pop(FROZEN, {}), is_leaf=is_lazy)
        params = trees.merge(frozen, trees.cast_floats(context.params, dtype))
        if train and "dropout" in rngs:
            params = self.weights.training_params(params, rngs["dropout"])
        with recording_calls(self.parts[1:]):
            preds, written = model.call(
                {"params": params, **collections},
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


def bind(module: AnyModel, microbatch: Tree, rngs: Rngs, method: str | None = None) -> BoundModel:
    """Traces a model's initialization to find its parts. Only the shapes of `microbatch` and `rngs` are used."""
    model, shapes = as_model(module), _shapes_of(microbatch)

    @jax.jit
    def create_variables(rngs: Rngs) -> Variables:
        inputs = _inputs(model, Context(step=0, batch=jax.tree.map(jnp.zeros_like, shapes)))
        return {"params": {}, **model.create_variables(inputs, rngs, method)}

    parts = [_outermost(module)]
    if isinstance(module, nn.Module):
        parts += find_submodules(lambda: jax.eval_shape(create_variables, rngs))
    elif isinstance(module, Nnx) and issubclass(module.nnx_class, ModelHooks):
        parts = [_outermost(module.without_values(rngs))]
    return BoundModel(module, tuple(parts), shapes, method, create_variables)


def as_bound(model: AnyModel | BoundModel) -> BoundModel:
    """A bound model as it is, or else what can be known of a model without inputs: its outermost module."""
    return model if isinstance(model, BoundModel) else BoundModel(model, (_outermost(model),))


def as_model(model: AnyModel) -> Model:
    """Puts what a user gave as a model behind the `Model` protocol."""
    if isinstance(model, nn.Module):
        return Linen(model)
    cls = model if isinstance(model, type) else type(model)
    if is_nnx_class(cls):
        raise ConfigError(
            f"model: {cls.__name__} is an NNX module, which the trainer has to build itself. "
            f"Write trainer.models.Nnx({cls.__name__}, ...) with its arguments by name, and without rngs."
        )
    if isinstance(model, type):
        raise ConfigError(f"model: {cls.__name__} is a class. Call it to get a model: {cls.__name__}(...).")
    if not isinstance(model, Model):
        raise ConfigError(f"model: expected a linen module or a trainer.models.Nnx, got a {cls.__name__}.")
    return model


def _outermost(module: object) -> Part:
    return Part((), module if isinstance(module, ModelHooks) else ModelHooks())


def _shapes_of(arrays: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)), arrays)


def _inputs(model: Model, context: Context) -> Inputs:
    keys = model.input_keys()
    return Inputs((), gather(context, keys, "model")) if keys else Inputs((context.batch,), {})
