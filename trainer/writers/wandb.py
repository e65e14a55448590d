"""A writer for Weights & Biases."""

import html
import importlib.util
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer import config
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory
from trainer.summaries.base import HistogramValue, ImagesValue, TextValue
from trainer.system import files
from trainer.writers.base import Writer


class WandB(Writer):
    """Logs to Weights & Biases. A resumed run continues the same W&B run. It needs the `wandb` package.

    Args:
        project: The W&B project to log to.
        **options: More arguments for `wandb.init`, such as `mode="offline"` or `entity`.

    Example:
        >>> writers = [trainer.writers.TensorBoard(), trainer.writers.WandB(project="dpo", mode="offline")]
    """

    def __init__(self, project: str = "trainer", **options: Any) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError("WandB needs the wandb package: pip install wandb")
        self._options = {"project": project, **options}
        self._run: Any = None
        self._exit_code = 0

    def open(self, workdir: epath.Path | None, step: int) -> None:
        import wandb

        defaults: dict[str, Any] = {}
        if workdir is not None:
            directory = RunDirectory(workdir)
            if not files.exists(id_file := directory.wandb_id_file):
                files.write_atomically(id_file, uuid.uuid4().hex.encode())
            saved = directory.read_record()["config"]
            defaults = {
                "id": files.read(id_file).decode(),
                "resume": "allow",
                "name": workdir.name,
                "config": saved and config.flatten(saved),
                "dir": None if files.is_remote(workdir) else str(workdir),
            }
        self._run = wandb.init(**(defaults | self._options))
        self._exit_code = 0
        # W&B's own step can't go back, as ours does when a run resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        self._run.log({"step": step, **{f"{split}/{name}": _for_wandb(value) for name, value in values.items()}})

    def fail(self) -> None:
        """Has the run shown as failed, until a later launch goes on with it."""
        self._exit_code = 1

    def close(self) -> None:
        self._run.finish(exit_code=self._exit_code)


def _for_wandb(value: object) -> object:
    import wandb

    match value:
        case ImagesValue(pixels):
            return [wandb.Image(image) for image in pixels]
        case TextValue(texts):
            return wandb.Html("".join(f"<pre>{html.escape(text)}</pre>" for text in texts))
        case HistogramValue(edges, counts):
            merged = [counts[start : start + 2].sum() for start in range(0, len(counts), 2)]  # It takes 512 at most.
            return wandb.Histogram(np_histogram=(merged, [*edges[:-1:2], edges[-1]]))  # type: ignore[arg-type]
    return value
