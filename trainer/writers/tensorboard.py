"""TensorBoard event files, in one folder for each split."""

import html
import math
import struct
import time
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from trainer.runs.directory import RunDirectory
from trainer.runs.log_file import LogFile
from trainer.summaries.base import HistogramValue, ImagesValue, TextValue
from trainer.writers.base import Writer


class TensorBoard(Writer):
    """Writes numbers, histograms, images and text to `WORKDIR/tensorboard`. It is the trainer's default writer.

    View them with `tensorboard --logdir WORKDIR/tensorboard`. Without a workdir, nothing is written.

    Example:
        >>> writers = [trainer.writers.TensorBoard()]
    """

    # tensorboardX only encodes the events. Its own writer's thread dies at an I/O error, and the run would then hang.

    def __init__(self) -> None:
        self._folder: epath.Path | None = None
        self._first_step = 0
        self._files: dict[str, LogFile] = {}

    def open(self, workdir: epath.Path | None, step: int) -> None:
        self._folder = None if workdir is None else RunDirectory(workdir).tensorboard
        self._first_step = step + 1 if step else 0
        self._files = {}

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        if split not in self._files:
            name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
            self._files[split] = LogFile(self._folder / split / name)
            # The start of a session hides what earlier launches wrote about this step and later ones.
            header = _event(0, file_version="brain.Event:2") + _event(self._first_step, session_log={"status": "START"})
            self._files[split].append(header)
        summaries = filter(None, (_summary(tag, value) for tag, value in values.items()))
        self._files[split].append(_event(step, summary={"value": [summary.value[0] for summary in summaries]}))

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        self.flush()


def _summary(tag: str, value: object) -> Any:
    from tensorboardX import summary

    match value:
        case ImagesValue(pixels) if len(pixels):
            return summary.image(tag, pixels, dataformats="NHWC")
        case TextValue(texts):
            # TensorBoard renders Markdown, except inside <pre>.
            return summary.text(tag, "\n\n".join(f"<pre>{html.escape(text)}</pre>" for text in texts))
        case HistogramValue(edges, counts, total, squares) if len(counts):
            limits, heights = edges[1:].tolist(), counts.tolist()
            return summary.histogram_raw(tag, edges[0], edges[-1], sum(heights), total, squares, limits, heights)
        case int() | float() if math.isfinite(value):
            return summary.scalar(tag, value)
    return None


def _event(step: int, **contents: Any) -> bytes:
    """One record of an event file: a length and an event, each followed by its checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), step=step, **contents).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))
