"""Reference log-probabilities as a column of the data, computed once and kept in the run's directory."""

import dataclasses
import io
import time
import zipfile
from collections.abc import Sequence

import numpy as np
from etils import epath

from trainer.core.microbatches import each_microbatch
from trainer.data.dataset import Dataset, Numbers
from trainer.data.pipeline import InitialModel
from trainer.losses.preference.pairs import completion_log_probs
from trainer.system import console, files, hosts

COLUMN = "reference_log_probs"
_SECONDS_BETWEEN_SAVES = 20


def with_reference_scores(dataset: Dataset, blocks: Sequence[Numbers], model: InitialModel) -> Dataset:
    """Scores the examples in `blocks`, unless nothing reads the scores or the data brings its own."""
    if f"batch.{COLUMN}" not in model.wanted_keys or COLUMN in dataset.examples[0].values:
        return dataset
    scores = np.full((len(dataset.examples), 2), np.nan, np.float32)
    dataset = dataclasses.replace(dataset, columns={**dataset.columns, COLUMN: scores})
    if not blocks:
        return dataset
    saved = _SavedScores(model.folder and model.folder / files.digest(dataset.fingerprint, model.identity))
    known = saved.load_into(scores)

    # A block is what one update is the first to need. It is packed as that update will be, so the policy starts
    # from the very same numbers, and a score is the same whichever launch computed it.
    missing, unknown = [], int((~known[dataset.numbers]).sum())
    for index in range(len(blocks)):
        if not unknown:
            break
        if new := [number for number in dict.fromkeys(blocks[index]) if not known[number]]:
            known[new] = True
            unknown -= len(new)
            missing.append(new)
    if missing:
        console.say(f"Scoring {sum(map(len, missing)):,} pairs with the reference model.")
        collate = dataset.collator(model.shards)
        for block in console.track(missing, "Reference batch", len(missing)):
            for microbatch in each_microbatch(collate(block).arrays):
                real = microbatch["example_mask"]
                scores[microbatch["example_ids"][real]] = model.apply(completion_log_probs, microbatch)[real]
            saved.add(block, scores, now=block is missing[-1])
    return dataset


class _SavedScores:
    """A folder of files that each hold some whole blocks. The zip format gives them a checksum."""

    def __init__(self, folder: epath.Path | None) -> None:
        self._folder = folder
        self._unsaved: list[int] = []
        self._last_save = time.monotonic()

    def load_into(self, scores: np.ndarray) -> np.ndarray:
        known = np.zeros(len(scores), bool)
        folder = self._folder
        for file in [folder / name for name in files.names_in(folder) if name.endswith(".npz")] if folder else ():
            try:
                contents = files.read(file)
            except FileNotFoundError:  # Another process has just set it aside.
                continue
            try:
                with np.load(io.BytesIO(contents)) as part:
                    scores[part["numbers"]] = part["scores"]
                    known[part["numbers"]] = True
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
                if hosts.is_first():
                    moved = files.set_aside(file, "damaged")
                    console.say(f"A file of reference scores is damaged. It is now {moved} and will be computed again.")
        return known

    def add(self, block: list[int], scores: np.ndarray, *, now: bool) -> None:
        self._unsaved += block
        if self._folder and hosts.is_first() and (now or time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES):
            contents = io.BytesIO()
            np.savez(contents, numbers=self._unsaved, scores=scores[self._unsaved])
            files.write_atomically(
                self._folder / f"{files.digest(list(map(int, self._unsaved)))}.npz", contents.getvalue()
            )
            self._unsaved, self._last_save = [], time.monotonic()
