"""Tensors that hold a layer's experts together. They are read and written as if each expert had tensors of its own."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from trainer.errors import ModelError
from trainer.hf.checkpoint import Tensor, Window, whole_window


@dataclasses.dataclass(frozen=True)
class Fused:
    """Describes a tensor `MODULE.name`, `[experts, outputs, ...]`, that stands for the tensors `MODULE.N.part`.

    Attributes:
        name: The end of the tensor's name.
        parts: The ends of the names of one expert's tensors. They share the outputs equally, in this order.
        interleaved: Whether the parts take turns. Otherwise each has one stretch of the outputs.
        transposed: Whether the tensor is `[experts, inputs, outputs]`.
    """

    name: str
    parts: tuple[str, ...]
    interleaved: bool = False
    transposed: bool = False

    def holder(self, name: str) -> str | None:
        """Returns the name of the tensor that would hold this one, if it is one of the parts."""
        found = re.fullmatch(r"(.*\.experts)\.\d+\.(.*)", name)
        return f"{found[1]}.{self.name}" if found and found[2] in self.parts else None

    def describes(self, name: str) -> bool:
        return name.endswith(f".experts.{self.name}")

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """Returns the parts by name. Nothing is read yet."""
        experts, *shape = whole.shape
        if self.transposed:
            shape.reverse()
        if not shape or shape[0] % len(self.parts):
            raise ModelError(f"{whole.name} has shape {whole.shape}, which can't hold {' and '.join(self.parts)}.")
        module = whole.name.removesuffix(self.name)
        parts: dict[str, Tensor] = {}
        for expert in range(experts):
            for part, rows in self._rows(shape[0]).items():
                parts[f"{module}{expert}.{part}"] = ExpertSlice(
                    file=whole.file,
                    name=whole.name,
                    shape=(len(rows), *shape[1:]),
                    dtype=whole.dtype,
                    whole=whole,
                    expert=expert,
                    rows=rows,
                    transposed=self.transposed,
                )
        return parts

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Makes a tensor from all of its parts. If their types differ, it is float32."""
        first, *others = parts.values()
        dtype = first.dtype if all(other.dtype == first.dtype for other in others) else np.dtype(np.float32)
        shape = (len(self.parts) * len(first), *first.shape[1:])
        whole = np.empty((len(parts) // len(self.parts), *(shape[::-1] if self.transposed else shape)), dtype)
        rows = self._rows(shape[0])
        by_output = whole.swapaxes(1, 2) if self.transposed else whole
        for name, values in parts.items():
            expert, _, part = name.rpartition(".experts.")[2].partition(".")
            by_output[int(expert)][rows[part]] = values
        return whole

    def _rows(self, outputs: int) -> dict[str, range]:
        """Which of an expert's outputs belong to each part."""
        if self.interleaved:
            return {part: range(n, outputs, len(self.parts)) for n, part in enumerate(self.parts)}
        size = outputs // len(self.parts)
        return {part: range(n * size, (n + 1) * size) for n, part in enumerate(self.parts)}


@dataclasses.dataclass(frozen=True)
class ExpertSlice(Tensor):
    """Some outputs of one expert, as `[outputs, ...]`. Its `name` is that of the whole tensor."""

    whole: Tensor
    expert: int
    rows: range
    transposed: bool

    def read(self, window: Window) -> np.ndarray:
        outputs, *inputs = whole_window(window, len(self.shape))
        rows = self.rows[outputs]
        expert = slice(self.expert, self.expert + 1)
        span = slice(rows[0], rows[-1] + 1)
        if self.transposed:
            return self.whole.read((expert, *inputs, span))[0].T[:: rows.step]
        return self.whole.read((expert, span, *inputs))[0][:: rows.step]
