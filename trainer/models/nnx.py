"""An NNX module behind the `Model` protocol.

NNX uses private parts of JAX, so a new JAX can break it before Flax follows. It is imported only once it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epy
from flax import traverse_util

from trainer.core.keys import annotated_keys
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.models.parts import refusing_pretrained
from trainer.models.protocol import Inputs, Rngs, Variables, mode_arguments, wants_outputs

with epy.lazy_imports():
    from flax import nnx

__all__ = ["Nnx"]

_SOWN = "intermediates"


@dataclasses.dataclass(init=False, eq=False)
class Nnx:
    """A model that is written with Flax NNX. `Nnx(Net, **args)` stands for `Net(**args, rngs=...)`.

    Every `nnx.Param` is trained, `nnx.BatchStat`s go in the collection `batch_stats`, and any other variable or array
    goes in `state`. A parameter's path is the path of its attribute, such as `layers.0.kernel`.

    Before each call the module's `train()` or `eval()` runs, and its random streams get the keys of that step. If
    `__call__` has an argument `train`, `training`, `is_training`, `deterministic` or `rngs`, that is passed too.

    The module is called with the batch, unless it has keys. A key is a class attribute or a constructor argument
    that is annotated `trainer.Key`, or an entry of `args` that names an argument of `__call__`.

    Attributes:
        nnx_class: A subclass of `nnx.Module`.
        args: The arguments of its constructor by name, without `rngs`, and any keys.

    Example:
        >>> from flax import nnx
        >>> model = trainer.models.Nnx(nnx.Linear, in_features=3, out_features=1, inputs="batch.x")
        >>> model.input_keys()
        {'inputs': 'batch.x'}
    """

    nnx_class: type[nnx.Module]
    args: Mapping[str, Any]

    def __init__(self, nnx_class: type[nnx.Module], **args: Any) -> None:
        if not (isinstance(nnx_class, type) and is_nnx_class(nnx_class)):
            given = nnx_class.__name__ if isinstance(nnx_class, type) else f"a {type(nnx_class).__name__} object"
            raise ConfigError(f"Nnx needs a subclass of nnx.Module, as in Nnx(Net, width=8), and got {given}.")
        self.nnx_class, self.args = nnx_class, args
        self._check_args()

    @property
    def takes_trees(self) -> bool:
        """Whether the module's class says that it can take rows that are trees."""
        return bool(vars(self.nnx_class).get("takes_trees"))

    def input_keys(self) -> Mapping[str, str]:
        """Returns the path in the `Context` of each input, by the name of its argument in `__call__`."""
        defaults = {name: each.default for name, each in self._parameters.items() if each.default is not each.empty}
        given = {**defaults, **self.args}
        paths = {name: given.get(name, getattr(self.nnx_class, name, None)) for name in self._key_names}
        return {name: path for name, path in paths.items() if path is not None}

    def module(self, variables: Variables) -> nnx.Module:
        """Returns the NNX module with these variables, in evaluation mode.

        Args:
            variables: All collections, such as a train state's `variables`.
        """
        module = self._restore(variables, {"default": jax.random.key(0)})
        module.eval()
        return module

    def without_values(self, rngs: Rngs) -> nnx.Module:
        """Returns the NNX module with shapes in place of its arrays. Only the shapes of `rngs` are used."""
        return nnx.merge(*self._blank(rngs))

    def create_variables(self, inputs: Inputs, rngs: Rngs, method: str | None) -> Variables:
        """Builds the module with the keys `rngs`, and returns its variables. It needs no `inputs` or `method`."""
        with refusing_pretrained():
            state = nnx.state(self._build(rngs))
        return traverse_util.unflatten_dict(
            {path: leaf for path, leaf in _arrays_of(state).items() if path[0] != _SOWN}
        )

    def call(
        self, variables: Variables, inputs: Inputs, *, train: bool, rngs: Rngs, interms: Collection[str]
    ) -> tuple[Tree, Variables]:
        """Runs the module.

        Args:
            variables: All collections.
            inputs: The batch, or the value of each key.
            train: Whether the module is in training mode.
            rngs: A random key for each stream.
            interms: The keys into `interms` that will be read.

        Returns:
            The predictions, and every collection but `params` as it is after the call.
        """
        module, function = self._restore(variables, rngs), self.nnx_class.__call__
        before = _arrays_of(nnx.state(module))
        streams = {"rngs": nnx.Rngs(**rngs)} if "rngs" in inspect.signature(function).parameters else {}

        def run(module: nnx.Module) -> Tree:
            return call_in_mode(function, train, module, *inputs.args, **inputs.kwargs, **streams)

        if interms:
            outputs = nnx.Intermediate if wants_outputs(interms) else None
            preds, sown = nnx.capture(run, nnx.Intermediate, method_outputs=outputs)(module)
        else:
            preds, sown = run(module), nnx.State({})
        after = _arrays_of(nnx.state(module)) | _arrays_of(sown)
        # A variable that the call has added is not part of the train state.
        written = {path if path in before else (_SOWN, *path[1:]): leaf for path, leaf in after.items()}
        return preds, traverse_util.unflatten_dict(
            {path: leaf for path, leaf in written.items() if path[0] != "params"}
        )

    def _build(self, rngs: Rngs) -> nnx.Module:
        only_keys = set(self._key_names) - set(self._parameters)
        args = {name: value for name, value in self.args.items() if name not in only_keys}
        if "rngs" in self._parameters or self._takes_any_name:
            args["rngs"] = nnx.Rngs(**rngs)
        with nnx.use_eager_sharding(False):  # The trainer places every array, by its own rules.
            module = self.nnx_class(**args)
        # NNX counts an array attribute as state, but under `jit` it would take the tracer for a static value.
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.core.Tracer):
                    setattr(part, name, nnx.data(value))
        return module

    def _blank(self, rngs: Rngs) -> tuple[nnx.GraphDef[Any], nnx.State[Any, Any]]:
        """The module's structure, and its state with shapes in place of arrays."""
        graphs = []

        def state(rngs: Rngs) -> Any:  # `nnx.eval_shape` would apply the variables' own sharding annotations.
            graph, state = nnx.split(self._build(rngs))
            graphs.append(graph)
            return state

        shapes = jax.eval_shape(state, dict(rngs))
        return graphs[0], shapes

    def _restore(self, variables: Variables, rngs: Rngs) -> nnx.Module:
        """A new module that holds `variables`, and whose random streams start from `rngs`."""

        def filled(path: tuple[Any, ...], leaf: Any) -> Any:
            if isinstance(leaf, nnx.RngState):
                return leaf.replace(_random_state(leaf, path, rngs))
            if (collection := _collection_of(leaf)) == _SOWN:
                return leaf.replace(jax.tree.map(jnp.zeros_like, leaf.get_value()))
            value = functools.reduce(lambda tree, part: tree[str(part)], path, variables[collection])
            return leaf.replace(value) if isinstance(leaf, nnx.Variable) else value

        graph, blank = self._blank(rngs)
        module = nnx.merge(graph, nnx.map_state(filled, blank))
        # Unlike linen's, this layer would widen its output, and all that follows, to the float32 of its statistics.
        for _, part in nnx.iter_modules(module):
            if isinstance(part, nnx.BatchNorm) and part.dtype is None and part.scale is not None:
                part.dtype = part.scale.dtype
        return module

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """The constructor's parameters that can be given by name."""
        parameters = list(inspect.signature(self.nnx_class.__init__).parameters.values())[1:]
        return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}

    @property
    def _takes_any_name(self) -> bool:
        constructor = self.nnx_class.__init__
        return inspect.isfunction(constructor) and inspect.getfullargspec(constructor).varkw is not None

    @property
    def _key_names(self) -> list[str]:
        annotated = [
            name for owner in (*self.nnx_class.__mro__, self.nnx_class.__init__) for name in annotated_keys(owner)
        ]
        in_call = inspect.signature(self.nnx_class.__call__).parameters
        paths = [name for name, value in self.args.items() if isinstance(value, str) and name not in self._parameters]
        return list(dict.fromkeys([*annotated, *(name for name in paths if name in in_call)]))

    def _check_args(self) -> None:
        owner, known = self.nnx_class.__name__, [*self._parameters, *self._key_names]
        if "rngs" in self.args:
            raise ConfigError(f"Nnx({owner}) takes no rngs: they come from the trainer's seed and rng_streams.")
        for name in self.args:
            if name not in known and not self._takes_any_name:
                raise ConfigError(f"{owner} has no argument {name!r}. {suggest(name, sorted(set(known) - {'rngs'}))}")
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in (*self.args, "rngs"):
                raise ConfigError(f"{owner} needs the argument {name!r}, as in Nnx({owner}, {name}=...).")


def is_nnx_class(cls: type) -> bool:
    """Whether it is a subclass of `nnx.Module`. There is none until something else has imported NNX."""
    return "flax.nnx" in sys.modules and issubclass(cls, nnx.Module)


def is_bridge(module: object) -> bool:
    """Whether it is a linen module that holds an NNX module."""
    return "flax.nnx" in sys.modules and isinstance(module, nnx.bridge.ToLinen)


def call_in_mode(function: Callable[..., Any], train: bool, module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of an NNX module in training or evaluation mode. A mode argument that is already given stays."""
    if train:
        module.train()
    else:
        module.eval()
    given = inspect.signature(function).bind_partial(module, *args, **kwargs).arguments
    mode = {name: value for name, value in mode_arguments(function, train).items() if name not in given}
    return function(module, *args, **kwargs, **mode)


def _arrays_of(state: nnx.State[Any, Any]) -> dict[tuple[str, ...], Tree]:
    """Each value under its collection and its path. Random state is left out, since each step derives its own."""
    return {
        (_collection_of(leaf), *map(str, path)): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(state)
        if not isinstance(leaf, nnx.RngState)
    }


def _collection_of(leaf: object) -> str:
    collections = ((nnx.Param, "params"), (nnx.BatchStat, "batch_stats"), (nnx.Intermediate, _SOWN))
    return next((name for kind, name in collections if isinstance(leaf, kind)), "state")


def _random_state(variable: nnx.RngState, path: tuple[Any, ...], rngs: Rngs) -> jax.Array:
    """A count of zero, or a key that depends on the variable's stream and on its place in the module."""
    blank = variable.get_value()
    if not isinstance(variable, nnx.RngKey):
        return jnp.zeros(blank.shape, blank.dtype)
    key = jax.random.fold_in(rngs.get(variable.tag, rngs["default"]), zlib.crc32(repr(path).encode()))
    return jax.random.split(key, blank.shape) if blank.shape else key
