"""The exact gradient of a whole update, one microbatch at a time.

The update's loss is a function of the merged states of all its microbatches. A first pass notes each microbatch's
`coupling`; the second differentiates the loss through one microbatch at a time, with the others' states held fixed.
For an ordinary loss the coupling is just a count, so the compiler removes the model from the first pass.

A loss that compares every example with every other is too costly to differentiate for each microbatch. If its state
knows its `most_rows`, those are collected first, and the loss is differentiated once with respect to them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.sharding import PartitionSpec

from trainer.core.microbatches import Microbatches, Stack, Update
from trainer.core.states import Average, Collected, State
from trainer.core.trees import Arrays, Params, Tree
from trainer.models.protocol import Variables
from trainer.system import placement
from trainer.train.computing import equations

# The names that the two passes over a stack have in a compiled program, before the stack's number.
COUPLING, GRADIENTS = "coupling_of_stack_", "gradients_of_stack_"

LossStates = dict[str, State]
Outcome = tuple[LossStates, Tree, Variables]
"""The states that the objective reads, any other states, and the variables that are carried to the next microbatch."""
Run = Callable[[Params, Variables, Arrays, jax.Array], Outcome]
"""Takes the parameters, the carried variables, a microbatch and its number."""
Objective = Callable[[LossStates], jax.Array]
"""A sum with a term for each of the states that it is given."""


def accumulate(
    run: Run, objective: Objective, params: Params, carry: Variables, batch: Update
) -> tuple[Params, LossStates, Tree, Variables]:
    """The gradient of `objective(merged loss states)`, then what `run` would give for the batch in one piece."""
    if not isinstance(batch, Microbatches):

        def whole(params: Tree) -> tuple[jax.Array, Tree]:
            result = run(params, carry, batch, jnp.int32(0))
            return objective(result[0]), result

        grads, result = jax.grad(whole, has_aux=True)(params)
        return grads, *result

    run = jax.jit(run)  # Traced once for each shape, however often it is used below.
    shapes = jax.eval_shape(run, params, carry, batch.stacks[0].at_index(0), jnp.int32(0))[0]
    bounded = {name: state for name, state in shapes.items() if isinstance(state, Collected) and state.most_rows()}
    if not bounded:
        return _in_two_passes(run, objective, params, carry, batch.stacks)

    collected, starts = _collect(functools.partial(run, params, carry), bounded, batch.stacks)
    slopes = jax.grad(objective, allow_int=True)(collected)

    # Each of those losses now gives way to a plain sum with the same gradient: its rows times their slopes.
    def linear_run(params: Params, carry: Variables, microbatch: Arrays, number: jax.Array) -> Outcome:
        losses, others, carry = run(params, carry, microbatch, number)
        terms = {name: Average(_times_slopes(losses[name], slopes[name], starts[name][number])) for name in bounded}
        return losses | terms, others, carry

    def linear_objective(losses: LossStates) -> jax.Array:
        unchanged = {name: state for name, state in losses.items() if name not in bounded}
        return objective(unchanged) + sum(losses[name].compute() for name in bounded)

    grads, losses, others, carry = _in_two_passes(jax.jit(linear_run), linear_objective, params, carry, batch.stacks)
    return grads, losses | collected, others, carry


def _in_two_passes(
    run: Run, objective: Objective, params: Params, carry: Variables, stacks: Sequence[Stack]
) -> tuple[Params, LossStates, Tree, Variables]:
    firsts = _first_numbers(stacks)
    traced = [jax.make_jaxpr(run, return_shape=True)(params, carry, stack.at_index(0), firsts[0]) for stack in stacks]
    programs, shapes = zip(*traced, strict=True)
    # For each stack, the states of its microbatches along a leading axis.
    losses = [_empty(outcome[0], stack) for outcome, stack in zip(shapes, stacks, strict=True)]
    others = [_empty(outcome[1], stack) for outcome, stack in zip(shapes, stacks, strict=True)]

    def note_coupling(which: int, index: jax.Array, losses: list[Tree]) -> list[Tree]:
        states = run(params, carry, _microbatch(stacks[which], index), firsts[which] + index)[0]
        return _with(losses, which, index, _map_states(lambda state: state.coupling(), states))

    def add_gradient(which: int, index: jax.Array, so_far: tuple[Any, ...]) -> tuple[Any, ...]:
        total, losses, others, carry = so_far
        microbatch = _microbatch(stacks[which], index)

        def piece(params: Tree) -> tuple[jax.Array, Tree]:
            own_losses, own_others, new_carry = run(params, carry, microbatch, firsts[which] + index)
            new_losses = _with(losses, which, index, own_losses)
            return objective(_merged(new_losses)), (new_losses, _with(others, which, index, own_others), new_carry)

        value, backward, rest = jax.vjp(piece, params, has_aux=True)
        if _has_shard_map(programs[which].jaxpr):  # JAX can't always differentiate one into a reference.
            return jax.tree.map(jnp.add, total, *backward(jnp.ones_like(value))), *rest
        # Given references, a loop over layers adds to the sum in place, so a microbatch needs no gradient of its own.
        sums = jax.tree.map(jax.new_ref, total)
        backward.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
        return jax.tree.map(jax.ref.freeze, sums), *rest

    for which, stack in enumerate(stacks):
        count = jnp.where(firsts[-1] > 1, stack.count, 0)  # A lone microbatch is coupled to nothing.
        with jax.named_scope(f"{COUPLING}{which}"):
            losses = jax.lax.fori_loop(0, count, functools.partial(note_coupling, which), losses)
    so_far = (jax.tree.map(jnp.zeros_like, params), losses, others, carry)
    for which, stack in enumerate(stacks):
        with jax.named_scope(f"{GRADIENTS}{which}"):
            so_far = jax.lax.fori_loop(0, stack.count, functools.partial(add_gradient, which), so_far)
    grads, losses, others, carry = so_far
    return grads, _merged(losses), _merged(others), carry


def accumulate_in_replicas(
    run: Run, objective: Objective, params: Params, carry: Variables, batch: Microbatches
) -> tuple[Params, LossStates, Tree, Variables]:
    """`accumulate`, with each replica along `dp` adding up the gradient of its own rows. Those are summed once."""
    replicas = placement.size_of(("dp",))

    def in_replica(params: Tree, carry: Tree, stacks: tuple[Stack, ...], replica: jax.Array) -> Any:
        def run_together(params: Tree, carry: Tree, microbatch: Tree, number: jax.Array) -> Any:
            *states, carry = run(params, carry, microbatch, number * replicas + replica[0])
            return *(_fold(jax.lax.all_gather(kind, "dp")) for kind in states), carry

        # Every replica has the whole objective, and the gather above gives each state the gradient of all of them.
        own = batch.replace(stacks=stacks)
        grads, *rest = accumulate(run_together, lambda states: objective(states) / replicas, params, carry, own)
        return jax.lax.psum(grads, "dp"), *rest

    whole = PartitionSpec()
    stacks = tuple(Stack(PartitionSpec(None, "dp"), whole) for _ in batch.stacks)  # type: ignore[arg-type]
    separately = placement.per_device(in_replica, ["dp"], (whole, whole, stacks, PartitionSpec("dp")), whole)
    return separately(params, carry, batch.stacks, jnp.arange(replicas))


def _collect(
    run: Callable[[Arrays, jax.Array], Outcome], shapes: Mapping[str, Collected], stacks: Sequence[Stack]
) -> tuple[dict[str, Collected], dict[str, jax.Array]]:
    """For each loss, the rows that count in all microbatches, end to end, and where those of each microbatch start."""
    firsts = _first_numbers(stacks)

    def append(which: int, index: jax.Array, so_far: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        number = firsts[which] + index
        losses = run(_microbatch(stacks[which], index), number)[0]
        collected, starts = map(dict, so_far)
        for name in shapes:
            own, start = cast(Collected, losses[name]), starts[name][number]
            collected[name] = _with_rows(collected[name], own, start)
            starts[name] = starts[name].at[number + 1].set(start + own.mask.sum())
        return collected, starts

    empty = {name: _room_for(state) for name, state in shapes.items()}
    so_far = empty, dict.fromkeys(shapes, jnp.zeros(sum(stack.capacity for stack in stacks) + 1, jnp.int32))
    for which, stack in enumerate(stacks):
        with jax.named_scope(f"{COUPLING}{which}"):
            so_far = jax.lax.fori_loop(0, stack.count, functools.partial(append, which), so_far)
    collected, starts = so_far
    return {name: _nan_if_overfull(state, starts[name].max()) for name, state in collected.items()}, starts


def _room_for(state: Collected) -> Collected:
    return jax.tree.map(lambda leaf: jnp.zeros((state.most_rows(), *leaf.shape[1:]), leaf.dtype), state)


def _places(own: Collected, start: jax.Array) -> jax.Array:
    """Where a microbatch's rows lie among all. Those that don't count lie beyond the end."""
    return jnp.where(own.mask, start + jnp.cumsum(own.mask) - 1, own.most_rows() or 0)


def _with_rows(collected: Collected, own: Collected, start: jax.Array) -> Collected:
    return jax.tree.map(lambda rows, new: rows.at[_places(own, start)].set(new, mode="drop"), collected, own)


def _nan_if_overfull(state: Collected, rows: jax.Array) -> Collected:
    def marked(leaf: jax.Array) -> jax.Array:
        return jnp.where(rows > len(leaf), jnp.nan, leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(marked, state)


def _times_slopes(own: Collected, slopes: Collected, start: jax.Array) -> jax.Array:
    total = jnp.float32(0)
    for rows, of_all in zip(jax.tree.leaves(own), jax.tree.leaves(slopes), strict=True):
        if jnp.issubdtype(rows.dtype, jnp.floating):
            total += (rows * of_all.at[_places(own, start)].get(mode="fill", fill_value=0)).sum()
    return total


def _first_numbers(stacks: Sequence[Stack]) -> jax.Array:
    """The number of each stack's first microbatch, and then how many microbatches there are."""
    return jnp.cumsum(jnp.array([0, *(stack.count for stack in stacks)], jnp.int32))


def _has_shard_map(program: Jaxpr) -> bool:
    return any(eqn.primitive.name == "shard_map" for eqn in equations(program))


def _microbatch(stack: Stack, index: jax.Array) -> Tree:
    # If a stack has room for only one, the compiler would move its forward pass out of the loop, and so run it even
    # when the stack is empty. The barrier ties it to the loop's index.
    return jax.lax.optimization_barrier((stack.at_index(index), index))[0]


def _map_states(function: Callable[..., Any], *trees: Tree) -> Tree:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, State))


def _empty(shapes: Tree, stack: Stack) -> Tree:
    states = _map_states(lambda state: state.emptied(), jax.tree.map(jnp.zeros_like, shapes))
    return jax.tree.map(lambda leaf: jnp.full((stack.capacity, *leaf.shape), leaf, leaf.dtype), states)


def _with(stacked: list[Tree], which: int, index: jax.Array, states: Tree) -> list[Tree]:
    changed = jax.tree.map(lambda rows, row: rows.at[index].set(row), stacked[which], states)
    return [*stacked[:which], changed, *stacked[which + 1 :]]


@jax.jit
def _merged(stacked: list[Tree]) -> Tree:
    return functools.reduce(_merge, map(_fold, stacked))


def _merge(first: Tree, second: Tree) -> Tree:
    return _map_states(lambda a, b: a.merge(b), first, second)


def _fold(stacked: Tree) -> Tree:
    """Merges along the leading axis by halving, so that the program stays short and a merge may change shapes."""

    def take(index: int | slice) -> Tree:
        return jax.tree.map(lambda leaf: leaf[index], stacked)

    count = max((len(leaf) for leaf in jax.tree.leaves(stacked)), default=1)
    if count == 1:
        return take(0)
    pairs = _fold(jax.vmap(_merge)(take(slice(0, count - 1, 2)), take(slice(1, count, 2))))
    return _merge(pairs, take(count - 1)) if count % 2 else pairs
