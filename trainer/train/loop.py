"""One launch of a run: restore or initialize, update, log, save, evaluate, export."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self, SupportsInt

import jax
from etils import epath

from trainer.checkpoints.storage import can_retry_saves
from trainer.core.microbatches import each_microbatch
from trainer.data.feed import Batch, Launch, PendingBatch, as_saved
from trainer.errors import ConfigError, Interrupted, TrainingError, stop_signals
from trainer.runs import export
from trainer.runs.directory import RunDirectory
from trainer.runs.history import History, read_rows
from trainer.system import console, files, hosts
from trainer.train.callbacks import Profile
from trainer.train.computing import StepResult
from trainer.train.interval import Interval, value_at
from trainer.train.plan import Plan
from trainer.train.prefetch import Placed, prefetched
from trainer.train.saves import Saves
from trainer.writers.base import ShowsStatus, Writer


class Run:
    """One launch. It takes batches from the plan's feed, and knows nothing else of the training data."""

    @console.doing("Preparing the run")
    def __init__(self, plan: Plan, directory: RunDirectory | None, record: Mapping[str, Any]) -> None:
        self._plan, self._trainer, self._feed = plan, plan.trainer, plan.feed
        self._directory, self._record = directory, record
        self.history = History()
        self._writers: list[Writer] = [self.history]
        if hosts.is_first():
            self._writers += self._trainer.writers
        self._callbacks = list(self._trainer.callbacks)
        if directory and self._trainer.profile_steps:
            self._callbacks.append(Profile(*self._trainer.profile_steps, directory.profile))
        self._stop = StopRequest()
        self._saves = Saves(plan, directory, self.history, self._callbacks)

        self.state, note = self._saves.restore()
        self._step = int(self.state.step)
        self._position = note["feed"]
        self._weight_digests: dict[str, str] = note.get("initial_weights", {})
        self._interval = Interval(plan, note.get("interval"))

    def train(self) -> StepResult:
        # The first process may close its writers slowly, and JAX gives the others only a short time at exit.
        try:
            self._run()
        except Interrupted as interruption:
            if not interruption.forced:
                hosts.wait_for_all()
            raise
        hosts.wait_for_all()
        return self.state, self._interval.latest

    def _run(self) -> None:
        total, start = self._trainer.total_steps, self._step
        if start > total:
            raise ConfigError(f"{self._directory} is already at step {start}, and the run is to have {total} steps.")
        end = min(total, start + (self._trainer.stop_after_steps or total))
        if not self._finished:
            self._plan.check_coupling(self.state)
        hosts.on_first(lambda: files.retry(self._prepare_workdir, f"write to {self._directory}"))
        with contextlib.ExitStack() as stack:
            for writer in self._writers:
                stack.enter_context(_opened(writer, self._directory, start))
            if start and self._finished:
                console.say(f"This run has finished, at step {start}.")
            elif start:
                console.say(f"Resuming at step {start}.")
                self._say_changed_schedules()
            batches = self._start_data(end)
            for callback in self._callbacks:
                callback.on_start(start, self.state)
                stack.callback(callback.on_end)
            stack.callback(self._saves.wait)
            with self._stop:
                with prefetched(batches, end - start, self._plan.batch_shapes, self._receive) as placed:
                    self._train_or_stop(placed, end)
                self._save_and_wait()
                self._saves.prune()
            self._account_for_skipped_updates()
            if self._finished:
                self._finish()
            else:
                console.say(f"Stopped at step {self._step} of {total}. The same command goes on from there.")

    # Before the first update.

    @console.doing("Preparing the run's directory")
    def _prepare_workdir(self) -> None:
        if self._directory:
            self._plan.take_over(self._directory, self._record, step=self._step, finished=self._finished)

    def _say_changed_schedules(self) -> None:
        """A schedule that follows the run's length jumps when the length changes, as it does with more epochs."""
        rows = read_rows(self._directory.metrics_file) if self._directory else []
        if not (logged := [row for row in rows if row["split"] == "train"]):
            return
        row = logged[-1]
        applied_then = max(0, row["step"] - 1 - row.get("metrics/skipped_updates", 0))
        applied_now = self._step - int(self.state.guard.skipped)
        for name, schedule in self._trainer.schedules.items():
            old, now = row.get(f"schedules/{name}"), value_at(schedule, applied_now)
            if old is not None and not math.isclose(value_at(schedule, applied_then), old, rel_tol=1e-3):
                factor = f", {now / old:.3g} times as much" if old else ""
                console.say(
                    f"schedules.{name} was {old:.3g} at step {row['step']}. In this run of "
                    f"{self._trainer.total_steps} updates, it goes on at {now:.3g}{factor}."
                )

    @console.doing("Preparing the batches")
    def _start_data(self, end: int) -> Iterator[Batch | PendingBatch]:
        """Starts the feed and prepares the evaluators' data, for which both may run the initial model."""
        trainer, steps = self._trainer, range(self._step + 1, end + 1)

        def may_run(name: str) -> bool:
            if trainer.early_stopping_patience or self._is_evaluation_due(name):
                return True
            return any(trainer.evals[name].is_due(step, trainer.total_steps) for step in steps)

        cache = RunDirectory(trainer.shared_cache) if trainer.shared_cache else self._directory
        model = self._plan.initial_model(self.state, self._weight_digests, cache.model_columns if cache else None)
        self._launch = Launch(
            position=self._position,
            updates=len(steps),
            total_steps=trainer.total_steps,
            model=model,
            heed_a_stop=self._stop.raise_if_requested,
        )
        batches = iter(self._feed.batches(self._launch) if steps else ())
        self._evaluation_data = self._plan.evaluation_data(set(filter(may_run, self._plan.evaluations)), model)
        model.unload()
        return batches

    # The updates.

    def _train_or_stop(self, batches: Iterator[Placed | PendingBatch], end: int) -> None:
        with console.Progress("step", self._trainer.total_steps, self._step) as progress:
            try:
                self._train_until(end, batches, progress)
            except Interrupted as interruption:
                if interruption.forced:
                    raise
                self._save_and_wait()
                saved = " and saved. The same command goes on from there" if self._directory else ""
                raise Interrupted(interruption.signal_number, f"Stopped at step {self._step}{saved}.") from None

    def _train_until(self, end: int, batches: Iterator[Placed | PendingBatch], progress: console.Progress) -> None:
        checkpointer, interval, first = self._trainer.checkpointer, self._interval, self._step + 1
        self._evaluate()  # A launch may have been killed between saving a step and evaluating it.
        interval.resume_timing()
        while self._step < end and not self._finished:
            self._stop.raise_if_requested()
            has_news = self._update(*self._next_batch(batches))
            first_or_last = self._step in (first, end)
            saves = self._step == end or self._step % checkpointer.save_interval_steps == 0
            evaluates = any(map(self._is_evaluation_due, self._plan.evaluations))
            if first_or_last or saves or evaluates:
                interval.read()
            if has_news or first_or_last:
                progress.update(interval.latest_step, interval.describe(), important=first_or_last)
            if saves or (evaluates and checkpointer.best_metric):
                self._save()
            if saves or evaluates:
                self._evaluate()
                interval.resume_timing()
        self._evaluate()  # If the run has just stopped early, every evaluator is due.

    def _update(self, batch: Batch, flops: float) -> bool:
        """Starts one update and logs it if it is due. Says whether there is a newer result to show."""
        trainer, examples = self._trainer, self._feed.examples
        if self._directory and not batch.resume_at:
            raise ConfigError(
                "train_ds gave a Batch without `resume_at`, so a resumed run would repeat its data. Give each Batch "
                "the position that follows it, as in resume_at={'next': number + 1}, and start from `launch.position`."
            )
        self._step += 1
        self._position = batch.resume_at
        self.history.write_rollouts(self._step, batch.rollouts)
        for note in batch.notes:
            console.say(f"step {self._step}: {note}")
        logs = self._is_due(trainer.log_metrics_every)
        summarizes = self._is_due(trainer.log_summaries_every) and bool(self._plan.trainstep.aux.summaries)
        with jax.disable_jit(not trainer.jit):
            self.state, aux = self._plan.step(self.state, batch.arrays, summaries=summarizes)
        has_news = self._interval.add(self._step, aux, batch, flops)
        for callback in self._callbacks:
            callback.on_step(self._step, self.state, aux)
        if summarizes:
            summaries = aux.replace(loss_states={}, metric_states={}).compute(examples)
            self._write("train", summaries | aux.source.host_summaries(self._launch.model, self.state.weights))
        if logs:
            self._write("train", self._interval.close(examples))
        return has_news or logs

    def _is_due(self, every: int) -> bool:
        return self._step % every == 0 or self._step == self._trainer.total_steps

    def _write(self, split: str, values: Mapping[str, Any]) -> None:
        for writer in self._writers:
            writer.write(self._step, split, values)

    def _next_batch(self, batches: Iterator[Placed | PendingBatch]) -> Placed:
        try:
            ready = next(batches)
            waiting, flops = self._receive(ready(self.state)) if callable(ready) else ready
            batch = self._feed.before_update(waiting, self.state, self._launch)
        except Exception:  # The feed may run any code, such as a download that fails.
            if jax.process_count() == 1:  # Saving needs every host, and the others may not have met this error.
                self._save_and_wait()
            raise
        return (batch, flops) if batch.arrays is waiting.arrays else self._place(batch)

    def _receive(self, batch: Batch) -> Placed:
        """Runs ahead of training, on the thread that makes the batches, unless the batch needs the state."""
        if self._feed.length is None:  # Nobody has seen all of its data.
            for microbatch in each_microbatch(batch.arrays):
                for part in self._plan.trainstep.bound_model.parts:
                    part.module.check_microbatch(microbatch)
        # A feed may go on changing the same dictionary, which would then be ahead of the update that is saved.
        return self._place(dataclasses.replace(batch, resume_at=as_saved(dict(batch.resume_at), "train_ds: resume_at")))

    def _place(self, batch: Batch) -> Placed:
        plan = self._plan
        count_flops = plan.trainstep.bound_model.cost.training_flops
        flops = sum(map(count_flops, each_microbatch(batch.arrays))) if plan.peak_flops else 0
        return dataclasses.replace(batch, arrays=plan.trainstep.sharding.put_batch(batch.arrays)), flops

    # Saving and evaluating.

    def _save(self) -> None:
        interval = self._interval.to_note()
        if not self._saves.lacks(self._step):
            return
        if self.state.guard.nonfinite_in_a_row and not self._plan.trainstep.skip_nonfinite:
            raise TrainingError(f"step {self._step} is not saved: its weights are not finite.")
        for writer in self._writers:
            writer.flush()
        note = {"feed": dict(self._position), "initial_weights": self._weight_digests, "interval": interval}
        self._saves.start(self._step, self.state, note)

    def _save_and_wait(self) -> None:
        """Ends with this step saved, or with an error."""
        for _ in range(2):  # If saving fails in the background, the second round saves again and retries.
            self._save()
            self._saves.wait()

    def _is_evaluation_due(self, name: str) -> bool:
        """Whether an evaluator is due at this step and has not run."""
        due = self._finished or self._trainer.evals[name].is_due(self._step, self._trainer.total_steps)
        return due and (name, self._step) not in self.history.evaluations

    def _evaluate(self) -> None:
        for name, evaluation in self._plan.evaluations.items():
            if not self._is_evaluation_due(name):
                continue
            with console.doing(f"Evaluating {name}"):
                values = evaluation.run(self.state, self._evaluation_data[name], self._stop.raise_if_requested)
            self._plan.check_best_metric_is_among(name, values)
            self._write(name, values)
            for callback in self._callbacks:
                callback.on_evaluation(self._step, name, values)
            first = next((key for key, value in values.items() if type(value) is float), None)
            if first is not None and not self._finished:
                title = "loss" if first == "losses/total" else first
                console.say(f"{name} at step {self._step}: {title} {values[first]:.4f}")

    # The end.

    @property
    def _finished(self) -> bool:
        """Whether the run has all its steps, or has gone too many evaluations without a better result."""
        if self._step == self._trainer.total_steps:
            return True
        if (patience := self._trainer.early_stopping_patience) is None or (best := self._best_step) is None:
            return False
        return sum(step > best for step in self._best_metric_values) >= patience

    @property
    def _best_metric_values(self) -> dict[int, float]:
        return self.history.series(self._trainer.checkpointer.best_metric or "")

    @property
    def _best_step(self) -> int | None:
        return self._trainer.checkpointer.best_step(self._best_metric_values)

    def _account_for_skipped_updates(self) -> None:
        skipped = int(self.state.guard.skipped)
        total = f"{skipped:,} of {self._step:,} updates were skipped, because their loss or gradient was not finite."
        if self._finished and skipped > self._step / 2:
            raise TrainingError(
                f"{total} That is most of the run, so it has failed. Its checkpoints are kept. To find the cause, "
                "launch it with --fresh and checkify_error_categories=[nan]."
            )
        if skipped:
            console.say(total)

    def _finish(self) -> None:
        self._feed.check_learned(self._position)
        metric, best = self._trainer.checkpointer.best_metric, self._saves.best_step()
        if self._step < self._trainer.total_steps:
            console.say(f"Stopped early: {metric} was best at step {self._best_step}.")
        exported = self._directory and self._export(self._directory, best or self._step)
        for part in self.history.describe(self._step):
            console.say(part)
        if metric and best:
            values = self._best_metric_values
            console.say(f"The run's result is step {best}, the best saved step by {metric} ({values[best]:.4g}).")
            if self._best_step == 0:
                console.say(f"That is no better than the model was before training ({values[0]:.4g}).")
        if self._directory:
            hosts.on_first(functools.partial(self._directory.mark_finished, best))
            console.say(f"Results are in {files.shown(self._directory.path)}")
        if exported:
            console.say(f"The trained model is in {files.shown(exported)}")

    def _export(self, directory: RunDirectory, step: int) -> epath.Path | None:
        model = self._plan.trainstep.bound_model
        if not model.exporter.has_export():
            return None
        params = self._saves.weights_at(step, self.state)

        def write() -> epath.Path | None:
            return export.export_final(model, params, step, directory)

        return files.retry(write, f"export to {directory}") if can_retry_saves(directory.path) else write()


@contextlib.contextmanager
def _opened(writer: Writer, directory: RunDirectory | None, step: int) -> Iterator[None]:
    with console.doing("Opening the logs"):
        writer.open(directory.path if directory else None, step)
    try:
        yield
    except BaseException:
        if isinstance(writer, ShowsStatus):
            writer.fail()
        raise
    finally:
        writer.close()


class StopRequest:
    """While active, it notes the first signal. A second Ctrl-C interrupts at once; a scheduler may repeat SIGTERM."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._agreed: SupportsInt = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_requested(self) -> None:
        """Every process raises at the same call, whichever of them got the signal."""
        earlier, self._agreed = self._agreed, hosts.highest(self.signal_number or 0)
        # The devices' answer is read one call later, so that waiting for it leaves them no idle time.
        if number := int(self._agreed if isinstance(self._agreed, int) else earlier):
            raise Interrupted(number)

    def _note(self, number: int, frame: object) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise Interrupted(number, forced=True)
        self.signal_number = number
