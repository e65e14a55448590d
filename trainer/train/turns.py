"""Updates that apply the optimizer several times, as when a generator and a discriminator take turns."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from trainer.core import trees
from trainer.core.trees import Tree


def count_updates(opt_state: Tree, updates: jax.Array, params: Tree, wrt: Collection[str] | None) -> Tree:
    """Takes earlier turns out of an optimizer's counts, where these are to count whole updates.

    That holds for the count of a schedule, and for one that is shared with parameters whose turn it is not.

    Args:
        opt_state: The state that the optimizer is about to be given.
        updates: The number of updates that have been applied.
        params: The trained parameters.
        wrt: The paths of the parameters whose turn it is, or None for all.
    """

    def is_schedule(node: object) -> bool:
        return getattr(node, "_fields", None) == ("count",)

    owners = _owners(opt_state, trees.named_leaves(params))

    def limited(path: jax.tree_util.KeyPath, node: Tree) -> Tree:
        name = trees.path_name(path)
        is_count = name.rpartition(".")[2] == "count" and name not in owners
        is_shared = is_count and wrt is not None and not _parameters_near(name, owners).issubset(wrt)
        return jax.tree.map(lambda count: jnp.minimum(count, updates), node) if is_schedule(node) or is_shared else node

    return jax.tree.map_with_path(limited, opt_state, is_leaf=is_schedule)


def hold_others(wrt: Collection[str], grads: Tree, updates: Tree, opt_state: Tree, old: Tree) -> tuple[Tree, Tree]:
    """Undoes what the optimizer did for the parameters outside `wrt`.

    A gradient of zero is not enough to leave a parameter alone, because momentum and weight decay still move it.

    Args:
        wrt: The paths of the parameters that were differentiated.
        grads: What the optimizer was given. A parameter to which the step has added a gradient since is not held.
        updates: What the optimizer returned for the parameters.
        opt_state: The state that the optimizer returned.
        old: The state that the optimizer was given.

    Returns:
        The updates and the optimizer's state.
    """
    moves = {path: path in wrt or (grad != 0).any() for path, grad in trees.named_leaves(grads).items()}
    owners = _owners(old, moves)

    def advances(name: str) -> jax.Array | bool:
        paths = sorted(_parameters_near(name, owners))
        return functools.reduce(jnp.logical_or, (moves[path] for path in paths)) if paths else True

    return (
        jax.tree.map_with_path(lambda path, update: jnp.where(moves[trees.path_name(path)], update, 0), updates),
        jax.tree.map_with_path(lambda path, a, b: jnp.where(advances(trees.path_name(path)), a, b), opt_state, old),
    )


def _owners(opt_state: Tree, paths: Collection[str]) -> dict[str, str]:
    """The parameter that each leaf of the optimizer's state belongs to: the longest path that its name ends with."""
    owners = {}
    for name in trees.named_leaves(opt_state):
        parts = name.split(".")
        if endings := [ending for start in range(len(parts)) if (ending := ".".join(parts[start:])) in paths]:
            owners[name] = endings[0]
    return owners


def _parameters_near(name: str, owners: dict[str, str]) -> set[str]:
    """A leaf's own parameter. For one that has none, such as a count, those of the nearest leaves that do."""
    for subtree in reversed(trees.subtrees([name])):
        if paths := {path for leaf, path in owners.items() if f"{leaf}.".startswith(f"{subtree}.")}:
            return paths
    return set(owners.values())
