"""When a run exports its model, and what the run adds to the export: its pipeline's files and a model card."""

import contextlib
import tempfile
from collections.abc import Callable

from etils import epath

from trainer.checkpoints.reading import Checkpoint
from trainer.core.trees import Tree
from trainer.data.pipeline import Pipeline
from trainer.export import card, configs, folders, parts
from trainer.hf import hub
from trainer.models.binding import BoundModel
from trainer.models.hooks import INITIAL_WEIGHTS
from trainer.runs import migrations
from trainer.runs.directory import RunDirectory
from trainer.runs.history import read_rows
from trainer.system import console, files, hosts


def prepare_export(model: BoundModel, pipeline: Pipeline | None, directory: RunDirectory) -> None:
    """Called before more updates are made. It keeps what a later export needs, such as the tokenizer, in the run."""
    directory.exported_step_file.unlink(missing_ok=True)
    if pipeline is not None:
        _keep(pipeline.export, directory.assets)
    if model.exporter.has_export():
        _keep(model.exporter.keep_for_export, directory.base_model)


@console.doing("Exporting")
def export(
    model: BoundModel,
    params: Tree,
    directory: RunDirectory,
    folder: epath.Path,
    dtype: str | None = None,
    *,
    step: int,
) -> None:
    """Writes the weights after `step` updates to `folder`, with the pipeline's files and a model card."""
    draft = folders.draft_for(folder)
    base_model = directory.base_model.name

    def begin() -> None:
        files.delete(draft)
        files.retry(lambda: draft.mkdir(parents=True, exist_ok=True), f"create {draft}")
        files.copy_folder(directory.assets, draft)
        for name in files.names_in(draft):
            if name == base_model or name.startswith(f".{base_model}."):  # A kill can leave its draft behind.
                files.delete(draft / name)

    def finish() -> None:
        if not files.exists(draft / "README.md"):
            files.write_atomically(draft / "README.md", model_card(directory, step, draft).encode())
        folders.publish(draft, folder, unlisted=migrations.replaced_in_unlisted_export(folders.files_in(draft)))

    try:
        hosts.on_first(begin)
        model.exporter.export(params, draft, dtype=dtype)
        parts.write_collections(Checkpoint(directory.checkpoints, step), draft)
        hosts.on_first(finish)
    finally:
        if hosts.is_first():
            with contextlib.suppress(OSError):
                draft.rmtree(missing_ok=True)


def export_final(model: BoundModel, params: Tree, step: int, directory: RunDirectory) -> epath.Path | None:
    """Writes the run's `export/`, unless it already holds this step. Returns `None` if the model has no format."""
    if not model.exporter.has_export():
        return None
    folder, marker = directory.export, directory.exported_step_file
    line = f"{step}\n"

    def is_done() -> bool:
        return folder.exists() and marker.exists() and marker.read_text(encoding="utf-8") == line

    if not hosts.on_first(is_done):
        hosts.on_first(lambda: _keep(model.exporter.keep_for_export, directory.base_model))
        export(model, params, directory, folder, step=step)
        hosts.on_first(lambda: files.write_atomically(marker, line.encode()))
    return folder


def model_card(directory: RunDirectory, step: int, folder: epath.Path) -> str:
    """Describes the run's weights after `step` updates, which are exported in `folder`."""
    record = directory.read_record()
    return card.model_card(
        record,
        read_rows(directory.metrics_file),
        step,
        export=folder,
        initial_weights=record["model"].get(INITIAL_WEIGHTS, ""),
        license_fields=configs.read_json(directory.base_model / hub.ORIGIN).get("license", {}),
    )


def _keep(write: Callable[[epath.Path], None], folder: epath.Path) -> None:
    with tempfile.TemporaryDirectory() as local:  # transformers writes to local folders only.
        write(epath.Path(local))
        with files.replacing_folder(folder) as draft:
            files.copy_folder(epath.Path(local), draft)
