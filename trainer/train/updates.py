"""What surrounds the optimizer: skipping what is not finite, averaging the weights, and taking turns.

An update has turns if it applies the optimizer several times, as for a generator and a discriminator.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import optax

from trainer.core import trees
from trainer.core.context import Context
from trainer.core.trees import Params, Tree
from trainer.errors import ConfigError
from trainer.train.placed_model import check_patterns
from trainer.train.state import StaticLossScale, TrainState


def guarded(
    before: TrainState, after: TrainState, context: Context, scaler: StaticLossScale, skip_nonfinite: bool
) -> TrainState:
    """`after`, or `before` if the update is skipped, with the step and the guard moved on."""
    finite = _all_finite(context.loss_total, after.params if context.grads is None else context.grads)
    if context.wrt is not None:  # The context describes only the last turn.
        finite &= jnp.isfinite(optax.tree.norm(after.params))
    if skip_nonfinite:
        after = jax.tree.map(lambda new, old: new if new is old else jnp.where(finite, new, old), after, before)
    return after.replace(step=before.step + 1, guard=before.guard.after(finite, ~finite & skip_nonfinite, scaler))


def moving_average(before: TrainState, params: Params, decay: float) -> Tree:
    """`before.ema` with `params` added. The initial weights are left out, or a short run's average would be those."""
    rate = (1 - decay) / (1 - decay ** (before.step - before.guard.skipped + 1))
    return optax.incremental_update(params, before.ema, rate)


def split_params(state: TrainState, wrt: Sequence[str] | None) -> tuple[Params, Params]:
    """The trained parameters that the patterns in `wrt` match, and the rest."""
    if wrt is None:
        return state.params, {}
    field = "compute_gradients(wrt=...)"
    if isinstance(wrt, str) or not wrt:
        raise ConfigError(f"{field} needs a list with at least one pattern, not {wrt!r}.")
    check_patterns(field, wrt, state.all_params)
    for pattern in wrt:
        if not any(trees.matches(path, [pattern]) for path in trees.flatten(state.params)):
            raise ConfigError(f"{field}: {pattern!r} matches only frozen parameters, which have no gradient.")
    return trees.partition(state.params, lambda path: trees.matches(path, wrt))


def optimize(
    optimizer: optax.GradientTransformation, state: TrainState, context: Context, skip_nonfinite: bool
) -> tuple[optax.Updates, optax.OptState]:
    """Gives the optimizer `context.grads`. In a turn, the parameters outside `context.wrt` and their state are held."""
    counted = _count_updates(state.opt_state, state.step - state.guard.skipped, state.params, context.wrt)
    updates, opt_state = optimizer.update(context.grads, counted, state.params)
    if context.wrt is None:
        return updates, opt_state
    updates, opt_state = hold_others(context.wrt, context.grads, updates, opt_state, state.opt_state)
    if skip_nonfinite:  # Only the weights can tell `guarded` about a turn before the last.
        finite = _all_finite(context.loss_total, context.grads)
        updates = jax.tree.map(lambda update: jnp.where(finite, update, jnp.nan), updates)
    return updates, opt_state


def _all_finite(loss: jax.Array, grads: Tree) -> jax.Array:
    """Judges the gradients by their norm, which is computed anyway. If that overflows, so would clipping and Adam."""
    return jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(grads))


def _count_updates(opt_state: Tree, updates: jax.Array, params: Tree, wrt: Collection[str] | None) -> Tree:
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
