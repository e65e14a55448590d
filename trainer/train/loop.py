"""One launch of a run: restore or initialize, update, log, save, evaluate, export."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath

from trainer.checkpoints.checkpointer import Checkpoints
from trainer.checkpoints.storage import can_retry_saves
from trainer.core.context import FROZEN
from trainer.core.microbatches import each_microbatch
from trainer.core.trees import Tree
from trainer.data.feed import Batch, Launch, PendingBatch, as_saved
from trainer.errors import ConfigError, Interrupted, TrainingError, suggest
from trainer.runs import export
from trainer.runs.claim import take_over
from trainer.runs.directory import RunDirectory
from trainer.runs.history import History, read_rows
from trainer.runs.migrations import upgraded_note
from trainer.system import console, files, hosts
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.callbacks import Profile
from trainer.train.interval import Interval
from trainer.train.plan import Plan
from trainer.train.prefetch import Placed, prefetched
from trainer.train.state import TrainState
from trainer.train.stopping import StopRequest
from trainer.writers.base import ShowsStatus, Writer


class Run:
    def __init__(self, plan: Plan, directory: RunDirectory | None, record: Mapping[str, Any]) -> None:
        self._record = record
        self._plan, self._trainer, self._directory = plan, plan.trainer, directory
        self._checkpoints = None if directory is None else Checkpoints(directory.checkpoints, plan.init_state)
        restored = self._checkpoints and self._checkpoints.restore_newest(plan.state_shapes)
        self._state: TrainState
        self._state, note = restored or (plan.init_state(), {})
        self._step = int(self._state.step)
        self._saved_step: int | None = self._step
        self._feed = self._trainer.datasets.feed
        note = upgraded_note(note)
        self._position = note["feed"]
        self._weight_digests: dict[str, str] = note.get("initial_weights", {})
        self._interval = Interval(plan, note.get("interval"))
        self.history = History()
        self._writers = [self.history, *(self._trainer.writers if hosts.is_first() else ())]
        self._callbacks = list(self._trainer.callbacks)
        if directory and self._trainer.profile_steps:
            self._callbacks.append(Profile(*self._trainer.profile_steps, directory.profile))
        self._being_saved: int | None = None
        self._stop = StopRequest()

    @property
    def state(self) -> TrainState:
        """The state after the updates so far."""
        return self._state

    def train(self) -> tuple[TrainState, AuxiliariesState]:
        # The first process may close its writers slowly, and JAX gives the others only a short time at exit.
        try:
            self._run()
        except Interrupted as interruption:
            if not interruption.forced:
                hosts.wait_for_all()
            raise
        hosts.wait_for_all()
        return self._state, self._interval.latest

    def _run(self) -> None:
        total, start = self._trainer.total_steps, self._step
        if start > total:
            raise ConfigError(f"{self._directory} is already at step {start}, and the run is to have {total} steps.")
        end = min(total, start + (self._trainer.stop_after_steps or total))
        if not self._finished:
            self._plan.check_coupling(self._state)
        hosts.on_first(lambda: files.retry(self._prepare_workdir, f"write to {self._directory}"))
        with contextlib.ExitStack() as stack:
            for writer in self._writers:
                stack.enter_context(_opened(writer, self._directory, start))
            if start:
                console.say(
                    f"This run has finished, at step {start}." if self._finished else f"Resuming at step {start}."
                )
            if start and not self._finished:
                self._say_changed_schedules()
            self._prepare_data(end)
            for callback in self._callbacks:
                callback.on_start(start, self._state)
                stack.callback(callback.on_end)
            stack.callback(self._finish_saving)
            with self._stop:
                self._train_until(end)
                self._save_and_wait()
                self._prune()
            self._account_for_skipped_updates()
            if self._finished:
                self._finish()
            else:
                console.say(f"Stopped at step {self._step} of {total}. The same command goes on from there.")

    def _prepare_workdir(self) -> None:
        if self._directory:
            take_over(
                self._directory,
                self._record,
                step=self._step,
                finished=self._finished,
                former_hashes=self._trainer.datasets.former_hashes,
            )
            if self._step < self._trainer.total_steps:
                train = self._trainer.datasets.by_split.get("train")
                export.prepare_export(
                    self._plan.trainstep.bound_model, train.pipeline if train else None, self._directory
                )

    def _say_changed_schedules(self) -> None:
        """A schedule that follows the run's length jumps when the length changes, as it does with more epochs."""
        rows = read_rows(self._directory.metrics_file) if self._directory else []
        if not (logged := [row for row in rows if row["split"] == "train"]):
            return
        row = logged[-1]
        applied_then = max(0, row["step"] - 1 - row.get("metrics/skipped_updates", 0))
        applied_now = self._step - int(self._state.guard.skipped)
        for name, schedule in self._trainer.schedules.items():
            old = row.get(f"schedules/{name}")
            then, now = (float(schedule(n) if callable(schedule) else schedule) for n in (applied_then, applied_now))
            if old is not None and not math.isclose(then, old, rel_tol=1e-3):
                factor = f", {now / old:.3g} times as much" if old else ""
                console.say(
                    f"schedules.{name} was {old:.3g} at step {row['step']}. In this run of "
                    f"{self._trainer.total_steps} updates, it goes on at {now:.3g}{factor}."
                )

    def _prepare_data(self, end: int) -> None:
        trainer, steps = self._trainer, range(self._step + 1, end + 1)
        total, may_end_early = trainer.total_steps, bool(trainer.early_stopping_patience)
        coming = {
            name
            for name in self._plan.evaluations
            if may_end_early
            or self._is_evaluation_due(name)
            or any(trainer.evals[name].is_due(step, total) for step in steps)
        }
        cache = RunDirectory(trainer.shared_cache) if trainer.shared_cache else self._directory
        model = self._plan.initial_model(self._state, self._weight_digests, cache.model_columns if cache else None)
        self._launch = Launch(position=self._position, updates=len(steps), total_steps=total, model=model)
        self._batches = iter(self._feed.batches(self._launch) if steps else ())
        self._evaluation_data = self._plan.evaluation_data(coming, model)
        model.unload()

    def _train_until(self, end: int) -> None:
        trainer, start = self._trainer, self._step
        prefetching = prefetched(self._batches, end - start, self._plan.batch_shapes, self._receive)
        with prefetching as batches, console.Progress("step", trainer.total_steps, start) as progress:
            try:
                self._evaluate()  # A launch may have been killed between saving a step and evaluating it.
                self._interval.resume_timing()
                while self._step < end and not self._finished:
                    self._stop.raise_if_requested()
                    news = self._update(*self._next_batch(batches))
                    first_or_last = self._step in (start + 1, end)
                    saves = self._step == end or self._is_save_step()
                    evaluates = any(map(self._is_evaluation_due, self._plan.evaluations))
                    if first_or_last or saves or evaluates:
                        self._interval.read()
                    if news or first_or_last:
                        progress.update(self._interval.latest_step, self._interval.describe(), important=first_or_last)
                    if saves or evaluates:
                        if saves or trainer.checkpointer.best_metric:
                            self._save()
                        self._evaluate()
                        self._interval.resume_timing()
                self._evaluate()  # If the run has just stopped early, every evaluator is due.
            except Interrupted as interruption:
                if interruption.forced:
                    raise
                self._save_and_wait()
                saved = " and saved. The same command goes on from there" if self._checkpoints else ""
                raise Interrupted(interruption.signal_number, f"Stopped at step {self._step}{saved}.") from None

    def _update(self, batch: Batch, flops: float) -> bool:
        """Starts one update and logs it if it is due. Says whether there is a newer result to show."""
        trainer, interval, examples = self._trainer, self._interval, self._feed.examples
        if self._checkpoints and not batch.resume_at:
            raise ConfigError(
                "train_ds gave a Batch without `resume_at`, so a resumed run would repeat its data. Give each Batch "
                "the position that follows it, as in resume_at={'next': number + 1}, and start from `launch.position`."
            )
        self._step += 1
        self._position = batch.resume_at
        self.history.write_rollouts(self._step, batch.rollouts)
        for note in batch.notes:
            console.say(f"step {self._step}: {note}")
        logs, summarizes = (
            self._step % every == 0 or self._step == trainer.total_steps
            for every in (trainer.log_metrics_every, trainer.log_summaries_every)
        )
        summarizes &= bool(self._plan.trainstep.aux.summaries)
        with jax.disable_jit(not trainer.jit):
            self._state, aux = self._plan.step(self._state, batch.arrays, summaries=summarizes)
        news = interval.add(self._step, aux, batch, flops)
        for callback in self._callbacks:
            callback.on_step(self._step, self._state, aux)
        if summarizes:
            summaries = aux.replace(loss_states={}, metric_states={}).compute(examples)
            self._write("train", summaries | aux.source.host_summaries(self._state.weights))
        if logs:
            self._write("train", interval.close(examples))
        return news or logs

    def _next_batch(self, batches: Iterator[Placed | PendingBatch]) -> Placed:
        try:
            ready = next(batches)
            waiting, flops = self._receive(ready(self._state)) if callable(ready) else ready
            batch = self._feed.before_update(waiting, self._state, self._launch)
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

    def _is_save_step(self) -> bool:
        return self._step % self._trainer.checkpointer.save_interval_steps == 0

    def _save(self) -> None:
        interval = self._interval.to_note()
        if self._checkpoints is None or self._step == self._saved_step:
            return
        if self._state.guard.nonfinite_in_a_row and not self._trainer.trainstep.skip_nonfinite:
            raise TrainingError(f"step {self._step} is not saved: its weights are not finite.")
        for writer in self._writers:
            writer.flush()
        self._prune()
        note = {"feed": dict(self._position), "initial_weights": self._weight_digests, "interval": interval}
        self._checkpoints.save(self._step, self._state, note)
        self._saved_step = self._being_saved = self._step

    def _save_and_wait(self) -> None:
        """Ends with this step saved, or with an error."""
        for _ in range(2):  # If saving fails in the background, the second round saves again and retries.
            self._save()
            self._finish_saving()

    def _finish_saving(self) -> None:
        step, self._being_saved = self._being_saved, None
        if not self._checkpoints or step is None:
            return
        if not self._checkpoints.wait():
            self._saved_step = None
            return
        for callback in self._callbacks:
            callback.on_save(step, self._checkpoints.folder / str(step))

    def _prune(self) -> None:
        self._finish_saving()
        if self._checkpoints:
            self._checkpoints.prune(self._trainer.checkpointer.keep_last, also_keep=[self._best_saved_step()])

    def _is_evaluation_due(self, name: str) -> bool:
        """Whether an evaluator is due at this step and has not run."""
        due = self._finished or self._trainer.evals[name].is_due(self._step, self._trainer.total_steps)
        return due and (name, self._step) not in self.history.evaluations

    def _evaluate(self) -> None:
        for name, evaluation in self._plan.evaluations.items():
            if self._is_evaluation_due(name):
                values = evaluation.run(self._state, self._evaluation_data[name], self._stop.raise_if_requested)
                split, _, best = (self._trainer.checkpointer.best_metric or "").partition("/")
                if split == name and best not in values:
                    raise ConfigError(f"checkpointer.best_metric: {name} has no {best!r}. {suggest(best, values)}")
                self._write(name, values)
                for callback in self._callbacks:
                    callback.on_evaluation(self._step, name, values)
                first = next((key for key, value in values.items() if type(value) is float), None)
                if first is not None and not self._finished:
                    title = "loss" if first == "losses/total" else first
                    console.say(f"{name} at step {self._step}: {title} {values[first]:.4f}")

    def _write(self, split: str, values: Mapping[str, Any]) -> None:
        for writer in self._writers:
            writer.write(self._step, split, values)

    @property
    def _best_step(self) -> int | None:
        checkpointer = self._trainer.checkpointer
        return checkpointer.best_step(self.history.series(checkpointer.best_metric or ""))

    def _best_saved_step(self) -> int | None:
        checkpointer, checkpoints = self._trainer.checkpointer, self._checkpoints
        if not checkpointer.best_metric or not checkpoints:
            return None
        values = self.history.series(checkpointer.best_metric)
        return hosts.on_first(lambda: checkpointer.best_saved_step(values, checkpoints.folder))

    @property
    def _finished(self) -> bool:
        """Whether the run has all its steps, or has gone too many evaluations without a better result."""
        patience = self._trainer.early_stopping_patience
        if self._step == self._trainer.total_steps or patience is None:
            return self._step == self._trainer.total_steps
        evaluated, best = self.history.series(self._trainer.checkpointer.best_metric or ""), self._best_step
        return best is not None and sum(step > best for step in evaluated) >= patience

    def _account_for_skipped_updates(self) -> None:
        skipped = int(self._state.guard.skipped)
        total = f"{skipped:,} of {self._step:,} updates were skipped, because their loss or gradient was not finite."
        if self._finished and skipped > self._step / 2:
            raise TrainingError(
                f"{total} That is most of the run, so it has failed. Its checkpoints are kept. To find the cause, "
                "launch it with --fresh and checkify_error_categories=[nan]."
            )
        if skipped:
            console.say(total)

    def _weights_at(self, step: int) -> Tree:
        """The weights to export. Those of an earlier step are read without the frozen ones, which never change."""
        if step == self._step or not self._checkpoints:
            return self._state.for_inference.all_params
        shapes = self._plan.state_shapes
        changing = {name: tree for name, tree in shapes.collections.items() if name != FROZEN}
        wanted = shapes.replace(collections=changing, opt_state=None, frozen_models={})
        state, _ = self._checkpoints.restore(step, wanted)
        return state.replace(collections={**self._state.collections, **state.collections}).for_inference.all_params

    def _export(self, directory: RunDirectory, step: int) -> epath.Path | None:
        model = self._plan.trainstep.bound_model
        if not model.exporter.has_export():
            return None
        params = self._weights_at(step)

        def write() -> epath.Path | None:
            return export.export_final(model, params, step, directory)

        return files.retry(write, f"export to {directory}") if can_retry_saves(directory.path) else write()

    def _finish(self) -> None:
        self._feed.check_learned(self._position)
        metric, best = self._trainer.checkpointer.best_metric, self._best_saved_step()
        if self._step < self._trainer.total_steps:
            console.say(f"Stopped early: {metric} was best at step {self._best_step}.")
        exported = self._directory and self._export(self._directory, best or self._step)
        for part in self.history.describe(self._step):
            console.say(part)
        if metric and best:
            values = self.history.series(metric)
            console.say(f"The run's result is step {best}, the best saved step by {metric} ({values[best]:.4g}).")
            if self._best_step == 0:
                console.say(f"That is no better than the model was before training ({values[0]:.4g}).")
        if self._directory:
            hosts.on_first(functools.partial(self._directory.mark_finished, best))
            console.say(f"Results are in {files.shown(self._directory.path)}")
        if exported:
            console.say(f"The trained model is in {files.shown(exported)}")


@contextlib.contextmanager
def _opened(writer: Writer, directory: RunDirectory | None, step: int) -> Iterator[None]:
    writer.open(directory.path if directory else None, step)
    try:
        yield
    except BaseException:
        if isinstance(writer, ShowsStatus):
            writer.fail()
        raise
    finally:
        writer.close()
