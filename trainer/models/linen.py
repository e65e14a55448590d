"""A linen module behind the `Model` protocol."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn

from trainer.core import trees
from trainer.core.keys import keys_of
from trainer.core.trees import Tree
from trainer.models.nnx import call_in_mode, is_bridge
from trainer.models.protocol import Inputs, Rngs, Variables, mode_arguments, wants_outputs


@dataclasses.dataclass(frozen=True)
class Linen:
    """Implements `Model`."""

    module: nn.Module

    def input_keys(self) -> Mapping[str, str]:
        return keys_of(self.module)

    def create_variables(self, inputs: Inputs, rngs: Rngs, method: str | None) -> Variables:
        function, kwargs = getattr(type(self.module), method or "__call__"), inputs.kwargs
        parameters = inspect.signature(function).parameters
        if method and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            kwargs = {name: value for name, value in kwargs.items() if name in parameters}
        kwargs = {**mode_arguments(function, train=True), **kwargs}
        with nn.intercept_methods(functools.partial(_tell_bridge, True)):
            variables = nn.meta.unbox(self.module.init(dict(rngs), *inputs.args, method=method, **kwargs))
        return {name: tree for name, tree in variables.items() if not _is_sown(tree)}

    def call(
        self, variables: Variables, inputs: Inputs, *, train: bool, rngs: Rngs, interms: Collection[str]
    ) -> tuple[Tree, Variables]:
        with nn.intercept_methods(functools.partial(_tell_bridge, train)):
            preds, written = self.module.apply(
                variables,
                *inputs.args,
                rngs=dict(rngs),
                mutable=nn.DenyList("params"),
                capture_intermediates=wants_outputs(interms),
                **{**mode_arguments(type(self.module).__call__, train), **inputs.kwargs},
            )
        return preds, dict(written)


def _tell_bridge(
    train: bool, method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext
) -> Any:
    """Sets the mode of the NNX module inside any `nnx.bridge.ToLinen`, which builds it anew for each call."""
    if is_bridge(call.module) and call.method_name == "__call__":
        inner = kwargs.get("nnx_method") or "__call__"
        function = getattr(call.module.nnx_class, inner) if isinstance(inner, str) else inner
        kwargs = {**kwargs, "nnx_method": functools.partial(call_in_mode, function, train)}
    return method(*args, **kwargs)


def _is_sown(collection: Tree) -> bool:
    return all(type(leaf) is tuple for leaf in trees.flatten(collection).values())
