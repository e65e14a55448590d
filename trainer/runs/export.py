"""Writes a trained model in its own format."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

from etils import epath

from trainer.system import files, hosts
from trainer.data.pipeline import Pipeline
from trainer.models.hooks import ModelHooks, hooks_of
from trainer.runs import export_folder
from trainer.runs.model_card import model_card
from trainer.core.trees import Tree

ASSETS = "assets"
BASE_MODEL = "base_model"
"""The folder in `assets/` with what the model's export reads from outside the run."""
_MARKER = "export.step"


def can_export(model: Any) -> bool:
    return type(hooks_of(model)).export is not ModelHooks.export


def save_assets(pipeline: Pipeline, workdir: epath.Path) -> None:
    """Keeps what it takes to feed the model, such as its tokenizer, so that a later export needs no data."""
    _keep(pipeline.export, workdir / ASSETS)


def keep_base_model(model: Any, workdir: epath.Path) -> None:
    """Keeps the base model's small files, so that a later export needs nothing but the run."""
    if can_export(model):
        _keep(hooks_of(model).keep_for_export, workdir / ASSETS / BASE_MODEL)


def _keep(write: Callable[[epath.Path], None], folder: epath.Path) -> None:
    with tempfile.TemporaryDirectory() as local:  # transformers writes to local folders only.
        write(epath.Path(local))
        with files.replacing_folder(folder) as draft:
            files.copy_folder(epath.Path(local), draft)


def export(
    model: Any, params: Tree, workdir: epath.Path, folder: epath.Path, dtype: str | None = None, *, step: int
) -> None:
    """Writes the weights after `step` updates, with the pipeline's files and a model card."""
    draft = export_folder.draft_for(folder)

    def begin() -> None:
        files.delete(draft)
        files.retry(lambda: draft.mkdir(parents=True, exist_ok=True), f"create {draft}")
        files.copy_folder(workdir / ASSETS, draft)
        for name in files.names_in(draft):
            if name == BASE_MODEL or name.startswith(f".{BASE_MODEL}."):  # A kill can leave its draft behind.
                files.delete(draft / name)

    def finish() -> None:
        if not files.exists(draft / "README.md"):
            files.write_atomically(draft / "README.md", model_card(workdir, step).encode())
        export_folder.publish(draft, folder)

    try:
        hosts.on_first(begin)
        hooks_of(model).export(params, draft, dtype=dtype)
        hosts.on_first(finish)
    finally:
        if hosts.is_first():
            with contextlib.suppress(OSError):
                draft.rmtree(missing_ok=True)


def outdate(workdir: epath.Path) -> None:
    """Training goes on, so `export/` will have to be written again."""
    (workdir / _MARKER).unlink(missing_ok=True)


def export_final(model: Any, params: Tree, step: int, workdir: epath.Path) -> epath.Path | None:
    """The run's `export/`, written unless it already holds this step."""
    if not can_export(model):
        return None
    folder, marker, line = workdir / "export", workdir / _MARKER, f"{step}\n"
    if not hosts.on_first(lambda: folder.exists() and marker.exists() and marker.read_text() == line):
        hosts.on_first(lambda: keep_base_model(model, workdir))
        export(model, params, workdir, folder, step=step)
        hosts.on_first(lambda: files.write_atomically(marker, line.encode()))
    return folder
