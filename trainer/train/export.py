"""Writes a trained model in its own format."""

from etils import epath

from trainer import files
from trainer.model_hooks import ModelHooks, hooks_of
from trainer.train.plan import Plan
from trainer.train.state import TrainState


def can_export(plan: Plan) -> bool:
    return type(hooks_of(plan.trainstep.model)).export is not ModelHooks.export


def export(plan: Plan, state: TrainState, folder: epath.Path, dtype: str | None = None) -> None:
    """The folder appears whole or not at all."""
    with files.replacing_folder(folder) as draft:
        hooks_of(plan.trainstep.model).export(state.all_params, draft, dtype=dtype)
        plan.trainer.datasets.train.pipeline.export(draft)


def export_final(plan: Plan, state: TrainState, workdir: epath.Path) -> epath.Path | None:
    """The run's `export/`, written unless it already holds this step."""
    if not can_export(plan):
        return None
    folder, marker, step = workdir / "export", workdir / "export.step", f"{int(state.step)}\n"
    if not (folder.exists() and marker.exists() and marker.read_text() == step):
        export(plan, state, folder)
        files.write_atomically(marker, step.encode())
    return folder
