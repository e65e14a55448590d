"""Follows a run from another process, and evaluates each checkpoint as it appears."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainer.checkpoints.steps import steps_in
from trainer.checkpoints.storage import DamagedCheckpoint, MissingCheckpoint
from trainer.errors import ConfigError, TrainingError
from trainer.runs.directory import RunDirectory
from trainer.runs.history import History
from trainer.runs.record import changed, differences
from trainer.system import console, files

SECONDS_BETWEEN_LOOKS = 1.0

_SECONDS_TO_WAIT = 60
_MOST_STEPS_LISTED = 10

Results = Mapping[str, Mapping[str, Any]]
"""The values of each evaluator, by its name."""


class Watch:
    """Tells when a run has a new checkpoint, and when it has ended.

    A launch holds the directory's lock until its process ends, however it ends. Until a launch has been seen, one may
    still be starting, so the watch gives up only after `wait` seconds without a new checkpoint.
    """

    def __init__(self, directory: RunDirectory, wait: float | None) -> None:
        self.directory, self._wait = directory, _SECONDS_TO_WAIT if wait is None else wait
        self._last_news = time.monotonic()
        self._saw_a_launch = self._said_waiting = False

    def wait_for_the_run(self) -> None:
        """Returns once the run has written its record, or is no longer expected to."""
        while not self.directory.has_record() and not self._has_ended():
            self._pause()

    def steps(self) -> Iterator[int]:
        """Yields each step that is seen to have a checkpoint, oldest first, until the run has ended."""
        seen: set[int] = set()
        while True:
            ended = self._has_ended()  # This is asked first, so that the listing includes the run's last checkpoint.
            if new := [step for step in steps_in(self.directory.checkpoints) if step not in seen]:
                seen.update(new)
                yield from new
                self._last_news = time.monotonic()
            elif ended:
                return
            else:
                self._pause()

    def has_finished(self) -> bool:
        return self.directory.has_record() and self.directory.is_finished()

    def _has_ended(self) -> bool:
        if self.directory.is_locked():
            self._saw_a_launch = True
            return False
        return self._saw_a_launch or self.has_finished() or time.monotonic() - self._last_news >= self._wait

    def _pause(self) -> None:
        if not self._saw_a_launch and not self._said_waiting:
            where = files.shown(self.directory.path)
            console.say(f"Waiting up to {self._wait:g} seconds for a launch or a checkpoint in {where}. See --wait.")
            self._said_waiting = True
        time.sleep(SECONDS_BETWEEN_LOOKS)


def follow(
    watch: Watch,
    evaluate: Callable[[int], Results],
    *,
    name: str,
    evaluation_data: Mapping[str, str],
    overrides: Sequence[str],
    save_interval: int,
) -> Iterator[tuple[int, Results]]:
    """Evaluates each checkpoint that the follower `name` has not yet evaluated, and logs and yields the results.

    Args:
        watch: The run to follow. It must have written its record.
        evaluate: Gives the results at a step.
        name: The results of the evaluator `eval` are logged as the split `eval.NAME`.
        evaluation_data: A hash of each evaluator's data, by the evaluator's name.
        overrides: The changes to the run's config. Results under one name all have the same data and overrides.
        save_interval: The run's updates between checkpoints, from which the steps that were never seen are known.
    """
    run, damaged = watch.directory, []
    own, record = run.follower(name), run.read_record()
    with _logging(own, {"evaluation_data": dict(evaluation_data), "overrides": sorted(overrides)}) as history:
        splits = [f"{evaluator}.{name}" for evaluator in evaluation_data]
        done = {step for _, step in history.evaluations if all((s, step) in history.evaluations for s in splits)}
        if done:
            console.say(f"{len(done):,} steps were evaluated before, up to step {max(done):,}.")
        previous = max(done, default=0)
        for step in watch.steps():
            if step in done:
                continue
            _say_pruned(range(previous + save_interval - previous % save_interval, step, save_interval))
            previous = max(previous, step)
            _check_same_run(run, own, record)
            try:
                results = {f"{evaluator}.{name}": values for evaluator, values in evaluate(step).items()}
            except MissingCheckpoint:
                _say_pruned(range(step, step + 1))
            except DamagedCheckpoint as error:
                console.say(f"{error}. It is left out.")
                damaged.append(step)
            else:
                _check_same_run(run, own, record)
                for split in (split for split in results if (split, step) not in history.evaluations):
                    history.write(step, split, results[split])
                yield step, results
    console.say("The run has finished." if watch.has_finished() else "The run has not finished, and is not training.")
    if damaged:
        raise TrainingError(f"the checkpoints of steps {damaged} are damaged, and were not evaluated.")


@contextlib.contextmanager
def _logging(own: RunDirectory, setup: Mapping[str, Any]) -> Iterator[History]:
    name = own.path.name
    with own.locked(f"another process is following this run as {name!r}. Choose another --name."):
        history = History()
        history.open(own.path, sys.maxsize)
        if history.evaluations and changed(own.read_record(), setup):
            raise ConfigError(f"{own} holds results for other data or other overrides. Choose another --name.")
        own.write_record(setup)
        yield history


def _check_same_run(run: RunDirectory, own: RunDirectory, record: Mapping[str, Any]) -> None:
    """`--fresh` moves the follower's own folder aside with the run, and `--allow_changes` changes the record."""
    if not own.has_record() or differences(record, run.read_record()):
        raise ConfigError(f"{run} now holds another run than the one that was being followed. Start this again.")


def _say_pruned(steps: range) -> None:
    listed = (
        list(map(str, steps)) if len(steps) <= _MOST_STEPS_LISTED else [*map(str, steps[:2]), "...", str(steps[-1])]
    )
    if steps:
        console.say(f"Pruned before they could be evaluated: step {', '.join(listed)}. See checkpointer.keep_last.")
