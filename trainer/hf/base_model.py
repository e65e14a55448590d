"""The stored tensors of the model that training starts from. `source` is its name or folder, or None for a new model.

A run keeps a stand-in for that model: a folder with its small files, and a record of its name and its tensors' names.
"""

import pathlib
from typing import Any

from trainer.errors import ModelError
from trainer.hf import hub, mxfp4
from trainer.hf.checkpoint import Tensor, list_tensors
from trainer.hf.weight_names import WeightNames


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
    return list(mxfp4.dequantized(list_tensors(hub.model_folder(source, weights=True))))


def with_its_spellings(source: str | None, names: WeightNames) -> WeightNames:
    """Returns the names under which an export of a model from `source` holds its tensors."""
    return names.spelled_as(tensor_names(source)) if source and names.keeps_spelling else names


def original_name(source: str) -> str:
    """Returns the hub name or the absolute folder of the whole model, even if `source` is an adapter or a stand-in."""
    adapter = hub.adapter_folder(source)
    name = hub.base_of(adapter) if adapter else str(_origin(source).get("name", source))
    path = pathlib.Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _origin(source: str) -> dict[str, Any]:
    """If `source` is a stand-in, returns its record of the model that it replaces."""
    file = hub.model_folder(source) / hub.ORIGIN
    return hub.read_json(file) if file.exists() else {}
