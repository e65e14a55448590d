"""Updates that train only some of the parameters, as when a generator and a discriminator take turns."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from trainer.core import trees
from trainer.core.trees import Tree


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
    owners = {name: owner for name in trees.named_leaves(old) if (owner := _parameter_of(name, moves))}

    def advances(name: str) -> jax.Array | bool:
        """A leaf that belongs to no parameter, such as a count, follows the nearest leaves that do."""
        for subtree in (*reversed(trees.subtrees([name])), ""):
            if paths := {path for leaf, path in owners.items() if not subtree or f"{leaf}.".startswith(f"{subtree}.")}:
                return functools.reduce(jnp.logical_or, (moves[path] for path in sorted(paths)))
        return True

    return (
        jax.tree.map_with_path(lambda path, update: jnp.where(moves[trees.path_name(path)], update, 0), updates),
        jax.tree.map_with_path(lambda path, a, b: jnp.where(advances(trees.path_name(path)), a, b), opt_state, old),
    )


def _parameter_of(name: str, paths: Collection[str]) -> str | None:
    """The parameter that a leaf of the optimizer's state belongs to: the longest path that its name ends with."""
    parts = name.split(".")
    return next((end for start in range(len(parts)) if (end := ".".join(parts[start:])) in paths), None)
