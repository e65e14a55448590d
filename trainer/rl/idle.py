"""Notices when the rewards give the loss nothing to learn from, and says why."""

import dataclasses

import numpy as np

from trainer.errors import TrainingError

_ROUNDS_BEFORE_FIRST_NOTE = 3
_ROUNDS_BETWEEN_NOTES = 25


@dataclasses.dataclass(frozen=True)
class Signal:
    """What the rounds so far gave. It is saved with the feed's position.

    Attributes:
        was_seen: Whether any round of the run had a gradient.
        idle_rounds: How many of the latest rounds in a row had none.
        cause: Why the last round had none.
    """

    was_seen: bool
    idle_rounds: int = 0
    cause: str | None = None

    def after_round(self, cause: str | None) -> "Signal":
        if cause is None:
            return Signal(was_seen=True)
        return Signal(self.was_seen, self.idle_rounds + 1, cause)

    def notes(self) -> list[str]:
        is_first = not self.was_seen and self.idle_rounds == _ROUNDS_BEFORE_FIRST_NOTE
        if self.cause and (is_first or self.idle_rounds % _ROUNDS_BETWEEN_NOTES == 0):
            return [f"the last {self.idle_rounds} rounds had no gradient. In the latest, {self.cause}"]
        return []

    def check(self) -> None:
        if self.cause and not self.was_seen:
            raise TrainingError(f"the model learned nothing, since no round had a gradient. In the last, {self.cause}")


def why_idle(rewards: np.ndarray, advantages: np.ndarray, ended: np.ndarray, counted: np.ndarray) -> str | None:
    """Why a round has no gradient, or `None` if it has one. Each array has an entry for each completion."""
    if advantages[counted].any():
        return None
    if advantages.any():
        cause = "mask_truncated_completions left out every completion that had an advantage."
    elif np.isnan(rewards).all():
        cause = "every reward was None or NaN. Check that the rows have what the reward functions read."
    elif np.nanmin(rewards) == np.nanmax(rewards):
        cause = f"every reward was {np.nanmax(rewards):g}. rollouts.jsonl shows what the model wrote."
    else:
        cause = "all completions of a prompt had the same reward. Try a higher temperature or num_generations."
    if cut := np.count_nonzero(~ended):
        cause += f" {cut} of {len(ended)} completions were cut at train_ds.max_new_tokens."
    return cause
