"""Finds the smallest change that makes a run fit, with few compilations.

It climbs the ladder of changes, keeping each, until the run fits. The rung that it has reached is then needed. It keeps
only that one and climbs the lower rungs again, and so on, until nothing more is needed.
"""

import contextlib
import dataclasses
import itertools
import shlex
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from trainer.core.microbatches import Microbatches
from trainer.errors import UserError
from trainer.planning.changes import REMAT, Change, Rung
from trainer.planning.report import Memory, compile_step
from trainer.planning.sampling import compile_sampler
from trainer.system import console, devices
from trainer.train.computing import resolve_precision
from trainer.train.plan import Plan

_NEARLY_FULL = 0.95


@dataclasses.dataclass(frozen=True)
class Trial:
    """Some changes, and the plan that they give."""

    changes: tuple[Change, ...]
    plan: Plan
    memory: Memory

    @property
    def name(self) -> str:
        return " + ".join(change.name for change in self.changes) or "no change"

    @property
    def figure(self) -> str:
        if self.memory.peak == np.inf:
            return "more than the compiler accepts"
        size = f"{self.memory.peak / 1e9:.4g} GB"
        return f"{size}, compiled" if self.memory.is_compiled else f"at least {size}, by arithmetic"


class Search:
    """Tries changes to one run. `make_plan` gives the plan that a launch with some more overrides would have."""

    def __init__(self, plan: Plan, memory: Memory, make_plan: Callable[[Sequence[str]], Plan]) -> None:
        self._make_plan = make_plan
        self.trials: dict[tuple[Change, ...], Trial] = {(): Trial((), plan, memory)}

    def smallest(self, rungs: Sequence[Rung], needed: Sequence[Rung] = ()) -> Trial | None:
        """Returns a compiled trial that fits, with the `needed` rungs and the lowest possible of the others."""
        with contextlib.suppress(UserError):
            if found := self._fitting(needed):
                return found
        lower: list[Rung] = []
        for rung in rungs:
            try:
                found = self._fitting([*lower, rung, *needed])
            except UserError as error:
                console.say(f"  {rung[0].name}: refused. {error}")
                continue
            if found:
                return self.smallest(lower, [rung, *needed]) or found
            lower.append(rung)
        return None

    def _fitting(self, rungs: Sequence[Rung]) -> Trial | None:
        for chosen in itertools.product(*rungs):
            changes = _combined(chosen)
            if changes not in self.trials:
                adds_one = len(changes) > 1 and changes[:-1] == list(self.trials)[-1]
                trial = self.trials[changes] = self._try(changes)
                name = f"  + {changes[-1].name}" if adds_one else trial.name
                verdict = ", fits" if trial.memory.fits else ""
                console.say(f"  {name}: {trial.figure}{verdict}")
            if self.trials[changes].memory.fits:
                return self.trials[changes]
        return None

    def _try(self, changes: tuple[Change, ...]) -> Trial:
        with console.muted():
            plan = self._make_plan([override for change in changes for override in change.overrides])
            trial = Trial(changes, plan, Memory.least(plan))
            activations = max(_least_activations(trial, known) for known in self.trials.values())
            memory = dataclasses.replace(trial.memory, step=trial.memory.step + activations)
            if memory.fits:
                plan.check()
                step = compile_step(plan)
                memory = Memory.compiled(plan, step, compile_sampler(plan) if step else None)
        return Trial(changes, plan, memory)


def _combined(chosen: Sequence[Change]) -> tuple[Change, ...]:
    """The changes with those that they need, and only the last of each kind."""
    by_kind = {}
    for change in chosen:
        for included in (*change.needs, change):
            by_kind[included.kind] = included
    return tuple(by_kind.values())


def _least_activations(trial: Trial, known: Trial) -> float:
    """Bounds what `Memory.least` leaves out, from a compiled step that differs only in its optimizer or its shapes."""
    if not known.memory.is_compiled or known.memory.step == np.inf or _computation(trial) != _computation(known):
        return 0
    share = (_microbatch_sizes(trial.plan) / _microbatch_sizes(known.plan)).min(initial=1)
    # Nothing shrinks faster than dense attention, which goes with the square of a row's length.
    return max(0, known.memory.step - Memory.least(known.plan).step) * share**2


def _computation(trial: Trial) -> Hashable:
    step = trial.plan.trainstep
    has_remat = any(change.kind == REMAT for change in trial.changes)
    return resolve_precision(step.precision), step.sharding.mesh, has_remat, trial.memory.weights


def _microbatch_sizes(plan: Plan) -> np.ndarray:
    """The most elements that each array of a microbatch can have."""
    batch = plan.batch_shapes
    if not isinstance(batch, Microbatches):
        return np.array([max(1, leaf.size) for leaf in jax.tree.leaves(batch)])
    sizes = [[max(1, leaf.size // stack.capacity) for leaf in jax.tree.leaves(stack.arrays)] for stack in batch.stacks]
    return np.max(sizes, axis=0)


def search_and_show(search: Search, rungs: Sequence[Rung]) -> None:
    target = devices.current()
    room = f"{target.memory_bytes / 1e9:.4g} GB"
    console.say(f"Looking for the smallest change that fits in {room}. A compilation can take minutes.")
    found = search.smallest(rungs)
    if found is None:
        last = list(search.trials.values())[-1]
        console.say(
            f"No change makes this run fit in {room}. With {last.name}, it needs {last.figure}. "
            "Use a smaller model, or more or larger devices."
        )
        return
    console.say(f"With {found.name}:")
    if found.plan.trainer.datasets.fingerprint != search.trials[()].plan.trainer.datasets.fingerprint:
        found.plan.trainer.datasets.describe()
    found.plan.describe()
    found.memory.show()
    console.say("\n  ".join(["What that changes:", *(f"{change.name}: {change.effect}" for change in found.changes)]))
    flags = (shlex.quote(f"--cfg.{override}") for change in found.changes for override in change.overrides)
    if found.memory.peak > _NEARLY_FULL * target.memory_bytes:
        console.say("That leaves little to spare. If the launch runs out of memory, check with a lower --device_gb.")
    console.say(f"The run then needs {found.figure}. Add this to the end of the command:\n  {' '.join(flags)}")
