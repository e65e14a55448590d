"""The updates since the last log line: their merged states, their pace, and whether any of them went wrong."""

import base64
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import serialization

from trainer.core.states import MeanOrNan
from trainer.data.feed import Batch
from trainer.errors import TrainingError
from trainer.system import console
from trainer.train.auxiliaries import AuxiliariesState
from trainer.train.checks import describe_failure
from trainer.train.computing import resolve_precision
from trainer.train.plan import Plan

_UPDATES_IN_FLIGHT = 2
_SECONDS_BETWEEN_CHECKS = 0.5
# A policy's loss is near 0 however it does, so the progress line shows these metrics too.
_SHOWN = {"reward": "reward {:.4f}", "completions/mean_length": "length {:.1f}"}
_AVOID_OVERFLOW = " float16 overflows above 65504: try precision=bfloat16, which has the range of float32."


class Interval:
    """Merges on the host, in order of step. It is checkpointed, so an interruption does not show in the logs."""

    def __init__(self, plan: Plan, saved: str | None) -> None:
        self._trainer, self._batch_size = plan.trainer, plan.feed.batch_size
        self._saved = saved
        self._unread: list[tuple[int, AuxiliariesState, Mapping[str, float]]] = []
        self._merged: AuxiliariesState | None = None
        self._read_at = time.monotonic()
        self._pace = Pace(plan.peak_flops)
        self.latest = AuxiliariesState()
        self.latest_step = 0

    def add(self, step: int, aux: AuxiliariesState, batch: Batch, flops: float) -> bool:
        """Notes an update that may still be running. Says whether `latest` has moved on."""
        self._unread.append((step, aux, batch.metrics))
        self._pace.add(batch, self._batch_size, flops)
        if len(self._unread) >= _UPDATES_IN_FLIGHT:
            # The device has the next update queued, so this leaves it no idle time and keeps Ctrl-C prompt.
            self._unread[-_UPDATES_IN_FLIGHT][1].guard.skipped.block_until_ready()
            if time.monotonic() - self._read_at > _SECONDS_BETWEEN_CHECKS:
                self.read(leave=_UPDATES_IN_FLIGHT - 1)
                return True
        return False

    def read(self, leave: int = 0) -> None:
        """Waits for the updates, but for the last `leave`, and raises if one of them has to end the run."""
        count = len(self._unread) - leave
        ready = [(step, _with_metrics(aux, metrics)) for step, aux, metrics in self._unread[:count]]
        del self._unread[:count]
        if ready:
            self.latest_step, self.latest = jax.device_get(ready[-1])
            if self.latest.error is not None or self.latest.guard.finite_in_a_row < len(ready):
                for step, aux in jax.device_get(ready):
                    self._check(step, aux)
            for losses, metrics in jax.tree.map(np.asarray, [(aux.loss_states, aux.metric_states) for _, aux in ready]):
                numbers = AuxiliariesState(losses, metrics, source=self.latest.source)
                earlier = self._merged or self._restored(numbers)
                self._merged = numbers if earlier is None else earlier.merge(numbers)
        self._read_at = time.monotonic()
        self._pace.mark(unfinished=leave)

    def close(self, examples: Sequence[Any]) -> dict[str, Any]:
        """The values to log. A new interval begins."""
        self.read()
        assert self._merged is not None
        values = self._merged.per_update().compute(examples) | self._pace.values()
        guard, trainer = self.latest.guard, self._trainer
        for name, schedule in trainer.schedules.items():
            # The optimizer's own count leaves out the updates that were skipped.
            applied = max(0, self.latest_step - 1 - int(guard.skipped))
            values[f"schedules/{name}"] = value_at(schedule, applied)
        values["metrics/skipped_updates"] = int(guard.skipped)
        if guard.loss_scale != 1:
            values["metrics/loss_scale"] = float(guard.loss_scale)
        self._merged = None
        self._pace.restart()
        return values

    def to_note(self) -> str | None:
        self.read()
        return self._saved if self._merged is None else base64.b64encode(serialization.to_bytes(self._merged)).decode()

    def resume_timing(self) -> None:
        """Leaves the time since the last `read`, spent saving or evaluating, out of the pace."""
        self._pace.skip_pause()

    def describe(self) -> str:
        loss = sum(float(state.compute()) for state in self.latest.loss_states.values())
        metrics = self.latest.metric_states
        shown = [text.format(float(metrics[name].compute())) for name, text in _SHOWN.items() if name in metrics]
        return "  ".join([f"loss {loss:.4f}", *shown, self._pace.recent])

    def _restored(self, like: AuxiliariesState) -> AuxiliariesState | None:
        saved, self._saved = self._saved, None
        try:
            return None if saved is None else serialization.from_bytes(like, base64.b64decode(saved))
        except ValueError:
            console.say("The metrics have changed, so the next log line covers only the updates of this launch.")
            return None

    def _check(self, step: int, aux: AuxiliariesState) -> None:
        if aux.error is not None and (message := describe_failure(aux.error)):
            raise TrainingError(f"step {step}: {message}")
        if not (in_a_row := int(aux.guard.nonfinite_in_a_row)):
            return
        trainer, losses = self._trainer, aux.source.all_losses
        values = {name: float(state.compute()) for name, state in aux.loss_states.items()}
        found = ", ".join(f"losses/{name} is {value:.6g}" for name, value in values.items())
        advice = _AVOID_OVERFLOW if resolve_precision(trainer.trainstep.precision) == "float16" else ""
        for name, loss in losses.items():
            if math.isnan(values[name]) and (trainer.break_on_nan or loss.breaks_on_nan):
                raise TrainingError(f"step {step}: losses/{name} is NaN. The checkpoints are from before that.{advice}")
        if in_a_row >= trainer.max_nonfinite_updates:
            raise TrainingError(
                f"step {step}: the loss or its gradient has not been finite for {in_a_row} updates ({found}). "
                f"The checkpoints hold finite weights. To find the cause, set checkify_error_categories=[nan].{advice}"
            )
        outcome = "is skipped" if trainer.trainstep.skip_nonfinite else "is applied, as skip_nonfinite is off"
        console.say(f"step {step}: the loss or its gradient is not finite ({found}). The update {outcome}.")


def value_at(schedule: optax.ScalarOrSchedule, updates: int) -> float:
    """The value of an entry of `Trainer.schedules` once the optimizer has made so many updates."""
    return float(schedule(updates) if callable(schedule) else schedule)


def _with_metrics(aux: AuxiliariesState, metrics: Mapping[str, float]) -> AuxiliariesState:
    """Adds the numbers that a feed logs. A NaN is left out of the mean."""
    if not metrics:
        return aux
    totals: dict[str, Any] = {name: np.float32(value) for name, value in metrics.items()}
    states = {name: MeanOrNan(np.nan_to_num(total), np.float32(~np.isnan(total))) for name, total in totals.items()}
    return aux.replace(metric_states={**aux.metric_states, **states})


class Pace:
    """Steps and tokens over the time spent training."""

    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self.recent = ""
        self._since = time.monotonic()
        self._running: list[tuple[int, int, int, int, float]] = []
        self.restart()

    def restart(self) -> None:
        self._seconds = self._steps = self._examples = self._flops = 0.0
        self._tokens = self._computed = self._positions = 0

    def add(self, batch: Batch, examples: int, flops: float) -> None:
        computed = batch.tokens if batch.computed_tokens is None else batch.computed_tokens
        self._running.append((examples, batch.tokens, computed, batch.positions, flops))

    def mark(self, unfinished: int) -> None:
        """All updates added so far have finished, but for the last `unfinished`."""
        count = len(self._running) - unfinished
        done, self._running = self._running[:count], self._running[count:]
        if done:
            examples, tokens, computed, positions, flops = map(sum, zip(*done, strict=True))
            seconds = time.monotonic() - self._since
            self._since += seconds
            self._seconds += seconds
            self._steps += len(done)
            self._examples += examples
            self._tokens += tokens
            self._computed += computed
            self._positions += positions
            self._flops += flops
            self.recent = f"{(tokens or examples) / seconds:,.0f} {'tokens' if tokens else 'examples'}/s"

    def skip_pause(self) -> None:
        self._since = time.monotonic()

    def values(self) -> dict[str, float]:
        values = {"step_seconds": self._seconds / self._steps, "examples_per_second": self._examples / self._seconds}
        if self._positions:
            values["tokens_per_second"] = self._tokens / self._seconds
            values["computed_tokens"] = self._computed / self._steps
            values["padding_fraction"] = 1 - self._computed / self._positions
        if self._flops and self._peak_flops:
            values["flops_utilization"] = self._flops / self._seconds / self._peak_flops
        return {f"perf/{name}": value for name, value in values.items()}
