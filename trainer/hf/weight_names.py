"""How a model's parameter paths correspond to the tensors in a checkpoint."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.core import trees

__all__ = ["WeightNames"]

Index = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightNames:
    """By default a parameter's dotted path is its tensor's name. Patterns are shell-style and cover subtrees."""

    stacked: Sequence[str] = ("layers",)
    """Modules whose parameters have a leading axis for the index that follows this word in a tensor's name."""
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions and their replacements, applied in turn to a path once it has its indices."""
    transposed: Sequence[str] = ()
    """Paths of the matrices that the checkpoint holds as [in, out]."""
    base_prefix: str = ""
    """Such as "model.": what the names lack in a checkpoint that was saved without a head."""
    old_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Regular expressions and replacements that bring an old checkpoint's names up to date."""
    heads: Sequence[str] = ()
    """Paths that start at random if the checkpoint lacks them, and that are trained in full under LoRA."""
    unused: Sequence[str] = ()
    """Tensors that a checkpoint may hold and that are never read. The base prefix is optional."""
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Tensors that a checkpoint may hold as a copy of another, which is the one that is read and written."""
    no_lora: Sequence[str] = ()
    """Paths of `Linear` layers that get no adapter unless `lora_targets` names them."""
    peft_task: str | None = None
    """The `task_type` of an exported adapter."""

    def stacked_axes(self, path: str) -> int:
        return sum(part in self.stacked for part in path.split("."))

    def tensors(self, path: str, shape: Sequence[int]) -> dict[Index, str]:
        """The names of a parameter's tensors, by their index along its stacked axes."""
        return {index: self.name(path, index) for index in np.ndindex(*shape[: self.stacked_axes(path)])}

    def name(self, path: str, index: Index) -> str:
        indices = iter(index)
        name = ".".join(f"{part}.{next(indices)}" if part in self.stacked else part for part in path.split("."))
        name = _substitute(re.sub(r"\.embedding$", ".weight", name), self.renames)
        return re.sub(r"\.lora_[AB]$", r"\g<0>.weight", name)

    def is_transposed(self, path: str) -> bool:
        return path.endswith(".weight") and trees.matches(path, self.transposed)

    def is_head(self, path: str) -> bool:
        return trees.matches(path, self.heads)

    def is_unused(self, name: str) -> bool:
        return trees.matches(self.canonical(name), [pattern.removeprefix(self.base_prefix) for pattern in self.unused])

    def canonical(self, name: str) -> str:
        """One spelling for all the names that checkpoints give a tensor."""
        return _substitute(name, self.old_names).removeprefix(self.base_prefix)


def _substitute(name: str, replacements: Mapping[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
