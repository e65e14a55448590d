"""TensorBoard event files, in one folder for each split."""

import html
import math
import tempfile
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer import files
from trainer.summaries.base import HistogramValue, ImagesValue, TextValue
from trainer.writers.base import Writer

__all__ = ["TensorBoard"]


class TensorBoard(Writer):
    def __init__(self) -> None:
        self._folder: epath.Path | None = None
        self._remote: epath.Path | None = None
        self._first_step = 0
        self._writers: dict[str, Any] = {}

    def open(self, workdir: epath.Path | None, step: int) -> None:
        self._folder = None if workdir is None else workdir / "tensorboard"
        if self._folder and files.is_remote(self._folder):  # tensorboardX would need a storage client of its own.
            self._remote, self._folder = self._folder, epath.Path(tempfile.mkdtemp())
        self._first_step = step + 1 if step else 0

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        writer = self._writer(self._folder / split)
        for tag, value in values.items():
            match value:
                case ImagesValue(pixels) if len(pixels):
                    writer.add_images(tag, pixels, step, dataformats="NHWC")
                case TextValue(texts):
                    # TensorBoard renders Markdown, except inside <pre>.
                    writer.add_text(tag, "\n\n".join(f"<pre>{html.escape(text)}</pre>" for text in texts), step)
                case HistogramValue(edges, counts, total, squares) if len(counts):
                    limits, heights = edges[1:].tolist(), counts.tolist()
                    writer.add_histogram_raw(
                        tag, edges[0], edges[-1], sum(heights), total, squares, limits, heights, step
                    )
                case int() | float() if math.isfinite(value):
                    writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()
        if self._folder and self._remote:
            files.copy_folder(self._folder, self._remote)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._writers = {}
        self.flush()
        if self._folder and self._remote:
            self._folder.rmtree()
            self._remote = None

    def _writer(self, folder: epath.Path) -> Any:
        import tensorboardX

        if folder.name not in self._writers:
            self._writers[folder.name] = tensorboardX.SummaryWriter(
                str(folder),
                purge_step=self._first_step,
                flush_secs=10,
                # Two files opened in one second would otherwise get one name.
                filename_suffix=f".{uuid.uuid4().hex[:8]}",
            )
        return self._writers[folder.name]
