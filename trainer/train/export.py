"""Writes a trained model in its own format."""

import contextlib
import tempfile
from typing import Any

from etils import epath

from trainer import files, hosts
from trainer.data.pipeline import Pipeline
from trainer.model_hooks import ModelHooks, hooks_of
from trainer.train.state import TrainState
from trainer.trees import Tree

ASSETS = "assets"
_MARKER = "export.step"


def can_export(model: Any) -> bool:
    return type(hooks_of(model)).export is not ModelHooks.export


def save_assets(pipeline: Pipeline, workdir: epath.Path) -> None:
    """Keeps what it takes to feed the model, such as its tokenizer, so that a later export needs no data."""
    with tempfile.TemporaryDirectory() as local:  # transformers writes to local folders only.
        pipeline.export(epath.Path(local))
        with files.replacing_folder(workdir / ASSETS) as draft:
            files.copy_folder(epath.Path(local), draft)


def export(model: Any, params: Tree, workdir: epath.Path, folder: epath.Path, dtype: str | None = None) -> None:
    """The folder appears whole or not at all."""
    with files.replacing_folder(folder) if hosts.is_first() else contextlib.nullcontext(folder) as draft:
        hosts.on_first(lambda: files.copy_folder(workdir / ASSETS, draft))
        hooks_of(model).export(params, draft, dtype=dtype)


def outdate(workdir: epath.Path) -> None:
    """Training goes on, so `export/` will have to be written again."""
    (workdir / _MARKER).unlink(missing_ok=True)


def export_final(model: Any, state: TrainState, workdir: epath.Path) -> epath.Path | None:
    """The run's `export/`, written unless it already holds this step."""
    if not can_export(model):
        return None
    folder, marker, step = workdir / "export", workdir / _MARKER, f"{int(state.step)}\n"
    if not hosts.on_first(lambda: folder.exists() and marker.exists() and marker.read_text() == step):
        export(model, state.for_inference.all_params, workdir, folder)
        hosts.on_first(lambda: files.write_atomically(marker, step.encode()))
    return folder
