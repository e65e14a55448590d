"""Tensors that hold a layer's experts together. They are read and written as if each expert had tensors of its own."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from trainer.errors import ModelError
from trainer.hf.checkpoint import Tensor, Window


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
        count, *shape = whole.shape
        shape = shape[::-1] if self.transposed else shape
        if not shape or shape[0] % len(self.parts):
            raise ModelError(f"{whole.name} has shape {whole.shape}, which can't hold {' and '.join(self.parts)}.")
        module, parts = whole.name.removesuffix(self.name), dict[str, Tensor]()
        for expert in range(count):
            for part, rows in zip(self.parts, self._rows(shape[0]), strict=True):
                own = (whole.file, whole.name, (len(rows), *shape[1:]), whole.dtype)
                parts[f"{module}{expert}.{part}"] = Part(*own, whole, expert, rows, self.transposed)
        return parts

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Makes a tensor from all of its parts. If their types differ, it is float32."""
        first, *others = parts.values()
        dtype = first.dtype if all(other.dtype == first.dtype for other in others) else np.dtype(np.float32)
        shape = (len(self.parts) * len(first), *first.shape[1:])
        whole = np.empty((len(parts) // len(self.parts), *(shape[::-1] if self.transposed else shape)), dtype)
        rows = dict(zip(self.parts, self._rows(shape[0]), strict=True))
        for part_name, values in parts.items():
            expert, _, part = part_name.rpartition(".experts.")[2].partition(".")
            own = whole[int(expert)]
            (own.T if self.transposed else own)[rows[part]] = values
        return whole

    def _rows(self, outputs: int) -> list[range]:
        count, size = len(self.parts), outputs // len(self.parts)
        return [range(n, outputs, count) if self.interleaved else range(n * size, (n + 1) * size) for n in range(count)]


@dataclasses.dataclass(frozen=True)
class Part(Tensor):
    """Some outputs of one expert, as `[outputs, ...]`. Its `name` is that of the whole tensor."""

    whole: Tensor
    expert: int
    rows: range
    transposed: bool

    def read(self, window: Window) -> np.ndarray:
        first, *rest = (*window, *[slice(None)] * (len(self.shape) - len(window)))
        rows, order = self.rows[first], -1 if self.transposed else 1
        within = (slice(rows[0], rows[-1] + 1), *rest)[::order]
        values = self.whole.read((slice(self.expert, self.expert + 1), *within))[0]
        return (values.T if self.transposed else values)[:: rows.step]
