"""Gathers the hooks of a linen module's submodules, so that a pretrained model also works inside a user's module."""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from trainer.checkpoints.init_transform import Chain, InitTransform
from trainer.checkpoints.reading import FROZEN_PREFIX, Checkpoint
from trainer.core import trees
from trainer.core.keys import format_path, keys_of, parse_path
from trainer.core.trees import Tree
from trainer.errors import ConfigError
from trainer.losses.base import Loss
from trainer.losses.load_balancing import LoadBalancing
from trainer.models.decoder.stack import DecoderStack
from trainer.models.hooks import ModelHooks, attach_hooks, hooks_of
from trainer.models.protocol import Variables
from trainer.system import files, hosts

OTHER_WEIGHTS = "other_weights.safetensors"
COLLECTIONS = "collections.safetensors"
_CALLS = "calls"  # The name under which a submodule's batch and predictions are sown, for its own losses.


@dataclasses.dataclass
class Part:
    """A module that has hooks.

    Attributes:
        path: Where its variables are in each collection. It is empty for the outermost module.
        calls: How often a forward pass runs its `__call__`.
        stack: If it is a decoder, its layers, which run whichever of its methods is used.
    """

    path: tuple[str, ...]
    hooks: ModelHooks
    calls: int = 0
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

    def take(self, tree: Tree) -> Tree:
        """This module's share of a collection."""
        for name in self.path:
            tree = tree.get(name, {})
        return tree

    def put(self, tree: Tree, share: Tree) -> Tree:
        """A collection with this module's share replaced."""

        def replaced(tree: Tree, path: tuple[str, ...]) -> Tree:
            return {**tree, path[0]: replaced(tree.get(path[0], {}), path[1:])} if path else share

        return replaced(tree, self.path) if share else tree


@dataclasses.dataclass(frozen=True)
class GatheredHooks(ModelHooks):
    """The hooks of a module and of its submodules as one. Where two disagree, the outer module wins.

    Attributes:
        outer: The outermost module's own hooks.
        inner: The submodules that have hooks, each before those inside it.
    """

    outer: ModelHooks
    inner: Sequence[Part]

    @property
    def _parts(self) -> list[Part]:
        return [Part((), self.outer), *self.inner]

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        for part in reversed(self.inner):
            own_key = jax.random.fold_in(key, zlib.crc32(part.name.encode()))
            params = part.put(params, part.hooks.extend_params(part.take(params), own_key))
        return self.outer.extend_params(params, key)

    def initial_weights(self) -> InitTransform:
        transforms = [(part, part.hooks.initial_weights()) for part in reversed(self._parts)]
        return Chain([_Within(part, transform) for part, transform in transforms if transform != InitTransform()])

    def fingerprints(self) -> Mapping[str, str]:
        inner = {f"{name} ({p.name})": value for p in self.inner for name, value in p.hooks.fingerprints().items()}
        return {**inner, **self.outer.fingerprints()}

    def is_frozen(self, path: str) -> bool:
        return any(hooks.is_frozen(own) for hooks, own in self._owners(path))

    def is_exact_in(self, path: str, dtype: str) -> bool:
        return any(hooks.is_exact_in(own, dtype) for hooks, own in self._owners(path))

    def check_pipeline(self, pipeline: Any) -> None:
        for part in self.inner:
            if (source := _source_of(part.hooks)) and getattr(pipeline, "tokenizer", source) is None:
                raise ConfigError(
                    f"the model holds the pretrained {source} at {part.name}, but the data would be read as bytes. "
                    f"Set tokenizer={source!r} on the pipeline, or give the model a field `pretrained` with that name."
                )
            for name, loss in part.hooks.own_losses().items():
                if part.read_by(loss) is part and not part.calls:
                    raise ConfigError(f"{part.name} has the loss {name}, so the model must run it through __call__.")
        for part in self._parts:
            part.hooks.check_pipeline(pipeline)

    def check_as_frozen(self, pipeline: Any) -> None:
        for part in self._parts:
            part.hooks.check_as_frozen(pipeline)

    def check_microbatch(self, microbatch: Tree) -> None:
        for part in self._parts:
            part.hooks.check_microbatch(microbatch)

    def own_losses(self) -> Mapping[str, Loss]:
        """A submodule's loss keeps its name, unless several calls have a loss of that name."""
        found = collections.defaultdict(list)
        for part in self.inner:
            for name, loss in part.hooks.own_losses().items():
                calls = part.read_by(loss).calls
                for call in range(calls):
                    label = "/".join([*part.path, *([str(call)] if calls > 1 else []), name])
                    found[name].append((label, _reading_from(part, call, loss)))
        inner = {name if len(same) == 1 else label: loss for name, same in found.items() for label, loss in same}
        return {**inner, **self.outer.own_losses()}

    def sharding_rules(self) -> Sequence[tuple[str, Any]]:
        inner = [
            (f"{part.name}.{between}{pattern}", spec)
            for part in self.inner
            for pattern, spec in part.hooks.sharding_rules()
            for between in ("", "*.")  # A rule matches at any depth of its module.
        ]
        return [*self.outer.sharding_rules(), *inner]

    # A submodule can't answer these four: its rows and its batch need not be those of the outermost module.

    def has_independent_rows(self) -> bool:
        return self.outer.has_independent_rows()

    def describe_choices(self, microbatch: Tree, dtype: str) -> Sequence[str]:
        return self.outer.describe_choices(microbatch, dtype)

    def training_flops(self, microbatch: Tree) -> float:
        return self.outer.training_flops(microbatch)

    def has_export(self) -> bool:
        return bool(self._exported)

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes each submodule that has a format to a folder named after it, and the other parameters to one file."""
        if self.outer.has_export():
            self.outer.export(params, folder, dtype=dtype)
            return
        parts = self._exported
        # With several models, nothing says which of them the pipeline's tokenizer belongs to.
        hosts.on_first(lambda: _make_folders(folder, [part.name for part in parts], copy_files=len(parts) == 1))
        for part in parts:
            part.hooks.export(part.take(params), folder / part.name, dtype=dtype)
        others = {
            path: leaf for path, leaf in trees.flatten(params).items() if not any(p.relative(path) for p in parts)
        }
        if others:
            _write_arrays(trees.cast_floats(others, dtype or "float32"), folder / OTHER_WEIGHTS)

    def keep_for_export(self, folder: epath.Path) -> None:
        self.outer.keep_for_export(folder)

    def export_bytes(self, shapes: Tree) -> int:
        return max((part.hooks.export_bytes(part.take(shapes)) for part in self._exported), default=0)

    @property
    def _exported(self) -> list[Part]:
        """The outermost modules that have a format of their own."""
        parts = [part for part in self._parts if part.hooks.has_export()]
        return [part for part in parts if not any(other.relative(part.name) for other in parts if other is not part)]

    def _owners(self, path: str) -> list[tuple[ModelHooks, str]]:
        """The hooks of every module that holds a parameter, each with the parameter's path in that module."""
        return [(part.hooks, own) for part in self._parts if (own := part.relative(path))]


def export_collections(checkpoint: Checkpoint, folder: epath.Path) -> None:
    """Writes a step's variables that are no parameters, such as `batch_stats`. Every process must call this."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P())
    shapes = {
        name: jax.ShapeDtypeStruct(saved["shape"], saved["dtype"], sharding=everywhere)
        for name, saved in checkpoint.arrays.items()
        if name.startswith("collections.") and not name.startswith(FROZEN_PREFIX)
    }
    if arrays := {name.removeprefix("collections."): array for name, array in checkpoint.load(shapes).items()}:
        _write_arrays(arrays, folder / COLLECTIONS)


def _write_arrays(arrays: Mapping[str, jax.Array], file: epath.Path) -> None:
    whole = multihost_utils.process_allgather(arrays, tiled=True)
    hosts.on_first(lambda: files.write_atomically(file, safetensors.numpy.save(whole)))


@contextlib.contextmanager
def gathering_hooks(model: nn.Module) -> Iterator[None]:
    """Notes the submodules with hooks that run while `model` is initialized, and attaches their hooks to it."""
    parts: dict[tuple[str, ...], Part] = {}
    roots: list[nn.Module] = []  # The modules at the top of a tree of variables that are running now.

    def note(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        module = call.module
        if module.scope is None:
            return method(*args, **kwargs)
        if not module.path:
            roots.append(module)
        try:
            is_call = call.method_name == "__call__"
            if isinstance(module, ModelHooks) and roots:
                visit(module, is_call)
            elif isinstance(module, DecoderStack) and (decoder := parts.get(module.path[:-1])):
                decoder.stack = decoder.stack or Part(module.path, ModelHooks())
                decoder.stack.calls += is_call
            return method(*args, **kwargs)
        finally:
            if not module.path:
                roots.pop()

    def visit(module: Any, is_call: bool) -> None:
        if type(roots[-1]) is not type(roots[0]):
            _refuse_if_pretrained(module)
        elif module.path:
            if module.path not in parts:
                parts[module.path] = Part(module.path, module.unbind()[0])
            parts[module.path].calls += is_call

    with nn.intercept_methods(note):
        yield
    inner = sorted(parts.values(), key=lambda part: part.path)
    # The copy keeps the hooks from holding on to the model, whose end removes them.
    outer = model.clone() if inner and isinstance(model, ModelHooks) else ModelHooks()
    attach_hooks(model, GatheredHooks(outer, inner) if inner else None)


def refusing_pretrained() -> contextlib.AbstractContextManager[None]:
    """Raises if a pretrained module is initialized inside. It is for code in which nothing would load its weights."""

    def check(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        if call.module.scope is not None:
            _refuse_if_pretrained(call.module)
        return method(*args, **kwargs)

    return nn.intercept_methods(check)


def _refuse_if_pretrained(module: nn.Module) -> None:
    if (source := _source_of(module)) and module.is_initializing():
        raise ConfigError(
            f"model: the {type(module).__name__} of {source} is initialized on its own, so its weights would stay "
            "random. Call it as a submodule of a linen module: a field, or one made in setup or in a compact method."
        )


def recording_calls(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Sows the batch and the predictions of each submodule that has losses of its own, for those losses to read."""
    hooks = hooks_of(model)
    parts = hooks.inner if isinstance(hooks, GatheredHooks) else ()
    paths = {part.read_by(loss).path for part in parts for loss in part.hooks.own_losses().values()}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        result = method(*args, **kwargs)
        if call.method_name == "__call__" and call.module.scope and call.module.path in paths:
            call.module.sow(
                "intermediates", _CALLS, {"batch": args[0] if args else kwargs.get("batch"), "preds": result}
            )
        return result

    return nn.intercept_methods(record) if paths else contextlib.nullcontext()


def _source_of(module: object) -> str | None:
    return getattr(module, "pretrained", None) if isinstance(module, ModelHooks) else None


def _reading_from(part: Part, call: int, loss: Loss) -> Loss:
    """A submodule's loss, with its keys pointing to where that submodule's values are in the whole model's context."""

    def moved(key: str) -> str:
        root, *rest = parse_path(key)
        if root in ("batch", "preds"):
            return format_path(["interms", *part.read_by(loss).path, _CALLS, call, root, *rest])
        return format_path([root, *part.path, *rest]) if root in ("interms", "params", "all_params") else key

    return dataclasses.replace(loss, **{name: moved(key) for name, key in keys_of(loss).items()})  # type: ignore[arg-type]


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


def _make_folders(folder: epath.Path, names: Sequence[str], copy_files: bool) -> None:
    existing = [file for file in folder.iterdir() if not file.is_dir()] if copy_files else []
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in existing:
            file.copy(folder / name / file.name)
