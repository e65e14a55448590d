"""Adds the stop tokens that a text pipeline trained to an export."""

import json
from collections.abc import Sequence

import numpy as np
from etils import epath

from trainer.data.token_pipeline import TokenPipeline

__all__ = ["trained_ids", "write_stop_tokens"]

_EXAMPLES_SEARCHED = 2_000


def write_stop_tokens(folder: epath.Path, stop_ids: Sequence[int]) -> None:
    """Writes the stop tokens as a generation config, which the model's export merges with its own."""
    if stop_ids:
        settings = json.dumps({"eos_token_id": list(stop_ids)})
        (folder / "generation_config.json").write_text(settings + "\n", encoding="utf-8")


def trained_ids(pipeline: TokenPipeline, candidates: Sequence[int]) -> list[int]:
    """Returns the candidates that are targets in an evenly spaced sample of the examples, or all without data."""
    candidates, missing = list(dict.fromkeys(candidates)), set(candidates)
    if pipeline.path is None and pipeline.source is None:
        return candidates
    examples = pipeline.dataset.examples
    for number in np.unique(np.linspace(0, len(examples) - 1, _EXAMPLES_SEARCHED, dtype=int)):
        for name, column in examples[number].tokens.items():
            if name.endswith("labels"):
                missing = {token for token in missing if token not in column}
        if not missing:
            break
    return [token for token in candidates if token not in missing]
