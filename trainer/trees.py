"""Parameter trees as flat dictionaries with dotted paths."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from flax import traverse_util

Tree = Any


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": x}}` becomes `{"a.b": x}`."""
    return traverse_util.flatten_dict(dict(tree), sep=".")


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, for trees with no dot in any name."""
    return traverse_util.unflatten_dict(dict(flat), sep=".")


def merge(*trees: Mapping[str, Any]) -> dict[str, Any]:
    """One nested dictionary with the leaves of all. Later trees win."""
    flat = {path: leaf for tree in trees for path, leaf in traverse_util.flatten_dict(dict(tree)).items()}
    return traverse_util.unflatten_dict(flat)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a shell-style pattern names `path` or a subtree that holds it."""
    return any(fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*") for pattern in patterns)
