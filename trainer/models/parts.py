"""The parts of a model, which are the modules that have hooks: how they are found, and how their hooks combine.

This is what lets a pretrained model work inside a user's module.
"""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from etils import epath

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.core.keys import format_path, keys_of, parse_path
from trainer.core.trees import Params, Tree
from trainer.errors import ConfigError
from trainer.export.parts import write_parts
from trainer.losses.base import Loss
from trainer.losses.load_balancing import LoadBalancing
from trainer.models.decoder.stack import DecoderStack
from trainer.models.hooks import ExportHooks, ModelHooks, WeightHooks
from trainer.models.protocol import Variables

ModulePath = tuple[str, ...]

_CALLS = "calls"  # The name under which a submodule's batch and predictions are sown, for its own losses.


@dataclasses.dataclass(frozen=True)
class Part:
    """A module that has hooks, and its place in a model.

    Attributes:
        path: Where its variables are in each collection. It is empty for the outermost module.
        module: The module, without its variables.
        calls: How often a forward pass runs its `__call__`.
        stack: If it is a decoder, its layers, which run whichever of its methods is used.
    """

    path: ModulePath
    module: ModelHooks
    calls: int = 1
    stack: "Part | None" = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def read_by(self, loss: Loss) -> "Part":
        """The module whose batch and predictions one of this module's own losses reads."""
        return self.stack if self.stack and isinstance(loss, LoadBalancing) else self

    def relative(self, path: str) -> str | None:
        """A dotted path as this module knows it, or None if it lies outside the module."""
        prefix = f"{self.name}." if self.path else ""
        return path.removeprefix(prefix) if path.startswith(prefix) else None

    def own_key(self, key: jax.Array) -> jax.Array:
        """This module's share of a random key."""
        return jax.random.fold_in(key, zlib.crc32(self.name.encode())) if self.path else key

    def take(self, tree: Tree) -> Tree:
        """This module's share of a collection."""
        for name in self.path:
            tree = tree.get(name, {})
        return tree

    def put(self, tree: Tree, share: Tree) -> Tree:
        """A collection with this module's share replaced."""

        def replaced(tree: Tree, path: ModulePath) -> Tree:
            return {**tree, path[0]: replaced(tree.get(path[0], {}), path[1:])} if path else share

        return replaced(tree, self.path) if share else tree


def find_submodules(initialize: Callable[[], object]) -> list[Part]:
    """Returns the submodules with hooks that run while `initialize` traces a linen module, outer ones first.

    A compact method makes its submodules only when it runs, so there is no other way to learn of them.
    """
    modules: dict[ModulePath, ModelHooks] = {}
    stacks: dict[ModulePath, ModulePath] = {}  # By the path of the decoder.
    calls: collections.Counter[ModulePath] = collections.Counter()
    roots: list[nn.Module] = []  # The modules at the top of a tree of variables that are running now.

    def note(module: nn.Module, method_name: str) -> None:
        if type(roots[-1]) is not type(roots[0]):  # Some code initializes another module on its own.
            _refuse_if_pretrained(module)
            return
        if isinstance(module, ModelHooks):
            if module.path and module.path not in modules:
                modules[module.path] = module.unbind()[0]
        elif isinstance(module, DecoderStack):
            stacks.setdefault(module.path[:-1], module.path)
        if method_name == "__call__":
            calls[module.path] += 1

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        module = call.module
        if module.scope is None:
            return method(*args, **kwargs)
        if not module.path:
            roots.append(module)
        try:
            if roots:
                note(module, call.method_name)
            return method(*args, **kwargs)
        finally:
            if not module.path:
                roots.pop()

    with nn.intercept_methods(intercept):
        initialize()
    parts = []
    for path in sorted(modules):
        stack = Part(stacks[path], ModelHooks(), calls[stacks[path]]) if path in stacks else None
        parts.append(Part(path, modules[path], calls[path], stack))
    return parts


def refusing_pretrained() -> contextlib.AbstractContextManager[None]:
    """Raises if a pretrained module is initialized inside. It is for code in which nothing would load its weights."""

    def check(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        if call.module.scope is not None:
            _refuse_if_pretrained(call.module)
        return method(*args, **kwargs)

    return nn.intercept_methods(check)


def _refuse_if_pretrained(module: nn.Module) -> None:
    if (source := source_of(module)) and module.is_initializing():
        raise ConfigError(
            f"model: the {type(module).__name__} of {source} is initialized on its own, so its weights would stay "
            "random. Call it as a submodule of a linen module: a field, or one made in setup or in a compact method."
        )


def source_of(module: object) -> str | None:
    """The checkpoint that a module starts from, if it is a pretrained one."""
    return getattr(module, "pretrained", None) if isinstance(module, ModelHooks) else None


class WeightsOfParts(WeightHooks):
    """The weight hooks of a model's parts as one. Where two disagree, the outer module wins."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def extend_params(self, params: Params, key: jax.Array) -> Params:
        for part in reversed(self._parts):
            params = part.put(params, part.module.extend_params(part.take(params), part.own_key(key)))
        return params

    def training_params(self, params: Params, key: jax.Array) -> Params:
        for part in reversed(self._parts):
            params = part.put(params, part.module.training_params(part.take(params), part.own_key(key)))
        return params

    def initial_weights(self) -> InitTransform:
        transforms = []
        for part in reversed(self._parts):
            if (transform := part.module.initial_weights()) != InitTransform():
                transforms.append(_Within(part, transform) if part.path else transform)
        return Chain(transforms) if transforms else InitTransform()

    def fingerprints(self) -> Mapping[str, str]:
        hashes = {}
        for part in self._parts:
            for name, value in part.module.fingerprints().items():
                hashes[f"{name} ({part.name})" if part.path else name] = value
        return hashes

    def is_frozen(self, path: str) -> bool:
        return any(module.is_frozen(inner_path) for module, inner_path in self._holders(path))

    def is_exact_in(self, path: str, dtype: str) -> bool:
        return any(module.is_exact_in(inner_path, dtype) for module, inner_path in self._holders(path))

    def sharding_rules(self) -> Sequence[tuple[str, jax.P]]:
        rules = []
        for part in self._parts:
            prefixes = [f"{part.name}.", f"{part.name}.*."] if part.path else [""]  # A rule matches at any depth.
            for pattern, spec in part.module.sharding_rules():
                rules += [(prefix + pattern, spec) for prefix in prefixes]
        return rules

    def _holders(self, path: str) -> Iterator[tuple[ModelHooks, str]]:
        """Every module that holds a parameter, with the parameter's path in that module."""
        for part in self._parts:
            if inner_path := part.relative(path):
                yield part.module, inner_path


@dataclasses.dataclass(frozen=True)
class _Within(InitTransform):
    """Applies a transform to one module's variables."""

    part: Part
    inner: InitTransform

    def overwrites(self, variables: Variables) -> set[str]:
        paths = (path.partition(".") for path in self.inner.overwrites(self._shares(variables)))
        return {".".join([collection, *self.part.path, rest]) for collection, _, rest in paths}

    def transform(self, variables: Variables) -> Variables:
        shares = self.inner.transform(self._shares(variables))
        return {name: self.part.put(tree, shares[name]) for name, tree in variables.items()}

    def _shares(self, variables: Variables) -> Variables:
        return {name: self.part.take(tree) for name, tree in variables.items()}


class ExportOfParts(ExportHooks):
    """The export hooks of a model's parts as one. A part that has a format exports the parts inside it too."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._outermost = parts[0].module
        self._exported: list[Part] = []
        for part in parts:
            if part.module.has_export() and not any(outer.relative(part.name) for outer in self._exported):
                self._exported.append(part)

    def has_export(self) -> bool:
        return bool(self._exported)

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        if self._outermost.has_export():
            self._outermost.export(params, folder, dtype=dtype)
        else:
            write_parts({part.path: part.module for part in self._exported}, params, folder, dtype)

    def keep_for_export(self, folder: epath.Path) -> None:
        self._outermost.keep_for_export(folder)

    def export_bytes(self, shapes: Tree) -> int:
        return max((part.module.export_bytes(part.take(shapes)) for part in self._exported), default=0)


def losses_of(submodules: Sequence[Part]) -> dict[str, Loss]:
    """The submodules' own losses, one for each call. A loss keeps its name, unless there are several of that name."""
    by_name: dict[str, dict[str, Loss]] = collections.defaultdict(dict)
    for part in submodules:
        for name, loss in part.module.own_losses().items():
            calls = part.read_by(loss).calls
            for call in range(calls):
                place = [*part.path, str(call)] if calls > 1 else part.path
                by_name[name]["/".join([*place, name])] = _reading_from(part, call, loss)
    losses = {}
    for name, namesakes in by_name.items():
        for long_name, loss in namesakes.items():
            losses[name if len(namesakes) == 1 else long_name] = loss
    return losses


def recording_calls(submodules: Sequence[Part]) -> contextlib.AbstractContextManager[None]:
    """Sows the batch and the predictions of each submodule that has losses of its own, for those losses to read."""
    paths = {part.read_by(loss).path for part in submodules for loss in part.module.own_losses().values()}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        result = method(*args, **kwargs)
        if call.method_name == "__call__" and call.module.scope and call.module.path in paths:
            call.module.sow(
                "intermediates", _CALLS, {"batch": args[0] if args else kwargs.get("batch"), "preds": result}
            )
        return result

    return nn.intercept_methods(record) if paths else contextlib.nullcontext()


def _reading_from(part: Part, call: int, loss: Loss) -> Loss:
    """A submodule's loss, with its keys pointing to where that submodule's values are in the whole model's context."""

    def moved(key: str) -> str:
        root, *rest = parse_path(key)
        if root in ("batch", "preds"):
            return format_path(["interms", *part.read_by(loss).path, _CALLS, call, root, *rest])
        return format_path([root, *part.path, *rest]) if root in ("interms", "params", "all_params") else key

    return dataclasses.replace(loss, **{name: moved(key) for name, key in keys_of(loss).items()})  # type: ignore[arg-type]
