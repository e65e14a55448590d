"""Functions that address the leaves of parameter trees by dotted paths."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from trainer.core.quantized import is_lazy

Tree = Any
Params = dict[str, Any]
"""Weights in nested dictionaries, whose keys make up a parameter's dotted path."""
Arrays = Any
"""A batch in one piece: a tree of arrays, usually a dictionary of columns with the shape `[rows, ...]`."""


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": x}}` becomes `{"a.b": x}`."""
    return traverse_util.flatten_dict(dict(tree), sep=".")


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for trees with no dot in any name."""
    return traverse_util.unflatten_dict(dict(flat), sep=".")


def merge(*trees: Mapping[str, Any]) -> dict[str, Any]:
    """Merges nested dictionaries. If several have the same leaf, the last one wins."""
    flat = {path: leaf for tree in trees for path, leaf in traverse_util.flatten_dict(dict(tree)).items()}
    return traverse_util.unflatten_dict(flat)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a shell-style pattern names `path` or a subtree that holds it."""
    return any(fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*") for pattern in patterns)


def subtrees(paths: Iterable[str]) -> list[str]:
    """Returns the dotted paths and every prefix of them."""
    return list(dict.fromkeys(path.rsplit(".", cut)[0] for path in paths for cut in range(path.count("."), -1, -1)))


def path_name(key_path: Any) -> str:
    """Returns a JAX key path in dotted form."""
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Returns the leaves of any pytree by dotted path."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def partition(tree: Mapping[str, Any], chosen: Callable[[str], bool]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a nested dictionary into the leaves whose dotted paths are `chosen`, and the rest."""
    parts: dict[bool, dict[Any, Any]] = {True: {}, False: {}}
    for path, leaf in traverse_util.flatten_dict(dict(tree)).items():
        parts[chosen(".".join(path))][path] = leaf
    return traverse_util.unflatten_dict(parts[True]), traverse_util.unflatten_dict(parts[False])


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    def cast(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float and not is_lazy(leaf) else leaf

    return jax.tree.map(cast, tree, is_leaf=is_lazy)
