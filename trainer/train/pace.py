"""How fast training goes."""

import time

from trainer.data.feed import Batch


class Pace:
    """Steps and tokens over the time spent training."""

    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self.recent = ""
        self._since = time.monotonic()
        self._running: list[tuple[int, int, int, float]] = []
        self.restart()

    def restart(self) -> None:
        self._seconds = self._steps = self._examples = self._tokens = self._positions = self._flops = 0.0

    def add(self, batch: Batch, examples: int, flops: float) -> None:
        self._running.append((examples, batch.tokens, batch.positions, flops))

    def mark(self, unfinished: int) -> None:
        """All updates added so far have finished, but for the last `unfinished`."""
        count = len(self._running) - unfinished
        done, self._running = self._running[:count], self._running[count:]
        if done:
            examples, tokens, positions, flops = map(sum, zip(*done, strict=True))
            seconds = time.monotonic() - self._since
            self._since += seconds
            self._seconds += seconds
            self._steps += len(done)
            self._examples += examples
            self._tokens += tokens
            self._positions += positions
            self._flops += flops
            self.recent = f"{(tokens or examples) / seconds:,.0f} {'tokens' if tokens else 'examples'}/s"

    def skip_pause(self) -> None:
        self._since = time.monotonic()

    def values(self) -> dict[str, float]:
        values = {"step_seconds": self._seconds / self._steps, "examples_per_second": self._examples / self._seconds}
        if self._positions:
            values["tokens_per_second"] = self._tokens / self._seconds
            values["padding_fraction"] = 1 - self._tokens / self._positions
        if self._flops and self._peak_flops:
            values["flops_utilization"] = self._flops / self._seconds / self._peak_flops
        return {f"perf/{name}": value for name, value in values.items()}
