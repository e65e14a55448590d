"""The stored tensors of the model that training starts from. `source` is its name or folder, or None for a new model.

A run keeps a stand-in for that model: a folder with its small files, and a record of its name and its tensors' names.
"""

import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainer.errors import ModelError
from trainer.hf import hub
from trainer.hf.checkpoint import Tensor, dequantized, list_tensors
from trainer.hf.weight_names import WeightNames

# Tokens that never occur all get the same gradients, so their rows end up alike. In SmolLM2-135M the row of
# <|im_end|> is within 1.5% of another. In its instruct model the nearest row is 14% away.
_SHARE_OF_LENGTH = 0.05
_NEARLY_ZERO = 1e-6
_NEIGHBORS = 256  # Such tokens are reserved in blocks, so the whole table need not be read.


def parameter_tensors(source: str | None, names: WeightNames) -> dict[str, Tensor]:
    """Lists the tensors that hold parameters, by canonical name. There are none if the weights are gone."""
    if source is None:
        return {}
    try:
        stored = list_tensors(hub.model_folder(source, weights=True))
    except ModelError:
        return {}
    return names.to_read(stored)


def token_tables(source: str | None, names: WeightNames) -> list[Tensor]:
    """Lists the tensors that have a row for each token."""
    stored = parameter_tensors(source, names)
    wanted = [names.canonical(names.first_name(path)) for path in names.token_tables]
    return [stored[name] for name in wanted if name in stored]


def untrained(tokens: Iterable[int], tables: Sequence[Tensor]) -> list[int]:
    """Returns those of the tokens that one of the tables can't tell from another token."""
    return [token for token in tokens if any(_has_twin(table, token) for table in tables)]


def carried_tensors(source: str | None, names: WeightNames) -> list[Tensor]:
    """Lists the tensors that an export copies. No parameter holds them, so it can't do without them."""
    if source is None or not names.carried:
        return []
    try:
        if not any(names.is_carried(name) for name in tensor_names(source)):
            return []
        stored = list_tensors(hub.model_folder(source, weights=True), hub.CARRIED if _origin(source) else "model")
    except ModelError as error:
        raise ModelError(f"An export copies {', '.join(names.carried)} from {source}. {error}") from None
    return [tensor for name, tensor in stored.items() if names.is_carried(name)]


def tensor_names(source: str) -> list[str]:
    """Returns the names of all tensors as they are stored, but one name for each pair in MXFP4."""
    if recorded := _origin(source).get("tensors"):
        return recorded
    return list(dequantized(list_tensors(hub.model_folder(source, weights=True))))


def with_its_spellings(source: str | None, names: WeightNames) -> WeightNames:
    """Returns the names under which an export of a model from `source` holds its tensors."""
    return names.spelled_as(tensor_names(source)) if source and names.keeps_spelling else names


def original_name(source: str) -> str:
    """Returns the hub name or the absolute folder of the whole model, even if `source` is an adapter or a stand-in."""
    adapter = hub.adapter_folder(source)
    name = hub.base_of(adapter) if adapter else str(_origin(source).get("name", source))
    path = pathlib.Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _has_twin(table: Tensor, token: int) -> bool:
    if token >= table.shape[0]:
        return False
    start, stop = max(0, token - _NEIGHBORS), min(table.shape[0], token + _NEIGHBORS)
    rows = table.read((slice(start, stop),)).astype(np.float32)
    vector = rows[token - start]
    others = np.delete(rows, token - start, axis=0)
    nearest = np.linalg.norm(others - vector, axis=1).min()
    return bool(nearest <= _SHARE_OF_LENGTH * np.linalg.norm(vector) + _NEARLY_ZERO)


def _origin(source: str) -> dict[str, Any]:
    """If `source` is a stand-in, returns its record of the model that it replaces."""
    file = hub.model_folder(source) / hub.ORIGIN
    return hub.read_json(file) if file.exists() else {}
