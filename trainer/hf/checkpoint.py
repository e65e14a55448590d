"""Lists the tensors of a safetensors checkpoint, and reads parts of them."""

import dataclasses
import math
import pathlib
import re

import numpy as np
import safetensors

from trainer.errors import ModelError
from trainer.hf import hub

STORED_AS = {"bfloat16": "BF16", "float16": "F16"}

Window = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor on disk. Only the parts that are asked for are read."""

    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # Only BOOL has none in its name.
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def read(self, window: Window) -> np.ndarray:
        # The file is mapped for one tensor at a time, so what has been read doesn't stay resident.
        with safetensors.safe_open(self.file, "numpy") as file:
            if all(part.indices(size) == (0, size, 1) for part, size in zip(window, self.shape, strict=False)):
                return file.get_tensor(self.name)
            return file.get_slice(self.name)[window]


def list_tensors(folder: pathlib.Path, stem: str = "model") -> dict[str, Tensor]:
    """Lists the tensors in `model.safetensors`, or in the files that its index names."""
    files = [folder / f"{stem}.safetensors"]
    if not files[0].exists():
        index = folder / f"{stem}.safetensors.index.json"
        if not index.exists():
            raise ModelError(f"{folder} has no {stem}.safetensors. Weights in other formats must be converted first.")
        files = [folder / name for name in sorted(set(hub.read_json(index).get("weight_map", {}).values()))]
    tensors = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is not a mapping.
                    header = file.get_slice(name)
                    tensors[name] = Tensor(path, name, tuple(header.get_shape()), header.get_dtype())
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"{path} can't be read: {error}") from None
    return tensors
