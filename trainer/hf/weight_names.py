"""How a model's parameter paths correspond to the tensors in a checkpoint."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from trainer.core import trees
from trainer.hf.checkpoint import Fused, Tensor, dequantized

__all__ = ["WeightNames"]

Index = tuple[int, ...]

# The leaves that an adapter puts beside a weight, and what peft calls those that it stores.
DOWN, UP, SCALE, ROWS, ROW_IDS = "lora_A", "lora_B", "lora_scale", "new_rows", "new_row_ids"
ADAPTER_TENSORS = {DOWN: "lora_A.weight", UP: "lora_B.weight", ROWS: "token_adapter.trainable_tokens_delta"}
# The modules among a layer's experts that hold adapters' leaves. transformers has tensors of these names.
GATE_UP_PROJ, DOWN_PROJ = EXPERT_TARGETS = ("gate_up_proj", "down_proj")


def is_adapter(path: str) -> bool:
    """Whether the parameter at this path is one of an adapter's leaves."""
    return path.rpartition(".")[2] in (DOWN, UP, SCALE, ROWS, ROW_IDS)


def is_trained_adapter(path: str) -> bool:
    """Whether the parameter at this path is one of the leaves that an adapter trains and stores."""
    return path.rpartition(".")[2] in ADAPTER_TENSORS


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Maps a model's parameter paths to the names of a checkpoint's tensors.

    By default, a parameter's dotted path is the name of its tensor. Patterns are shell-style, and cover subtrees.

    Attributes:
        stacked: The modules whose parameters have a leading axis for the layers. In a tensor's name, the layer's index
            follows the module's name.
        kinds: If the layers are of several kinds, the numbers of the layers of each. In a path, the kind follows the
            stacked module's name, as in `layers.dense.mlp.weight`. A tensor's name has the layer's number instead.
        renames: Regular expressions and their replacements. They are applied in turn, once a path has its indices.
        transposed: Patterns for the paths of matrices that the checkpoint holds as `[in, out]`.
        base_prefix: The prefix, such as `"model."`, that the names lack in a checkpoint saved without a head.
        old_names: Regular expressions and replacements that bring an old checkpoint's names up to date.
        adapter_renames: More `renames`, for an exported adapter. peft names transformers' modules, and not its files.
        heads: Patterns for the paths that start at random if the checkpoint lacks them. LoRA trains them in full.
        unused: Patterns for tensors that a checkpoint may hold and that are never read. The base prefix is optional.
        tied: Maps each tensor that a checkpoint may hold as a copy to the original, which is the one read and written.
        no_lora: Patterns for the `Linear` layers that get no adapter unless `lora_targets` names them.
        token_tables: The paths of the `Embed` tables that have a row for each token. `add_tokens` needs them.
        peft_task: The `task_type` of an exported adapter.
        carried: Patterns for tensors that are never read, and that an export copies. The base prefix is optional.
        wide: Patterns for small tensors that a 16-bit checkpoint may hold in float32. Frozen, they stay in float32.
        keeps_spelling: Whether an export names each tensor as its source does, which may be by one of the `old_names`.
        spellings: The names of single tensors, by their canonical names. `spelled_as` fills it.
        fused: The tensors in which a checkpoint may hold all experts of a layer. With `keeps_spelling`, an export
            has those that its source has.

    Example:
        >>> names = trainer.models.WeightNames(renames={"^layers": "transformer.h"})
        >>> names.name("layers.mlp.weight", (3,))
        'transformer.h.3.mlp.weight'
    """

    stacked: Sequence[str] = ("layers",)
    kinds: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    transposed: Sequence[str] = ()
    base_prefix: str = ""
    old_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adapter_renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    heads: Sequence[str] = ()
    unused: Sequence[str] = ()
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)
    no_lora: Sequence[str] = ()
    token_tables: Sequence[str] = ()
    peft_task: str | None = None
    carried: Sequence[str] = ()
    wide: Sequence[str] = ()
    keeps_spelling: bool = False
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fused: Sequence[Fused] = ()

    def stacked_axes(self, path: str) -> int:
        """Counts the leading axes of this parameter that are stacked layers."""
        return sum(part in self.stacked for part in path.split("."))

    def tensors(self, path: str, shape: Sequence[int]) -> dict[Index, str]:
        """Returns the names of a parameter's tensors, by their index along its stacked axes."""
        return {index: self.name(path, index) for index in np.ndindex(*shape[: self.stacked_axes(path)])}

    def name(self, path: str, index: Index) -> str:
        """Returns the name of the parameter's tensor at this index along its stacked axes."""
        indices = iter(index)
        parts = path.split(".")
        named = []
        while parts:
            named.append(parts.pop(0))
            if named[-1] in self.stacked:
                number = next(indices)
                if parts and parts[0] in self.kinds:
                    number = self.kinds[parts.pop(0)][number]
                named.append(str(number))
        name = _substitute(re.sub(r"\.embedding$", ".weight", ".".join(named)), self.renames)
        module, dot, leaf = name.rpartition(".")
        name = module + dot + ADAPTER_TENSORS.get(leaf, leaf)
        return self.spellings.get(self.canonical(name), name)

    def first_name(self, path: str) -> str:
        """Returns the name of the parameter's tensor in the first layer."""
        return self.name(path, (0,) * self.stacked_axes(path))

    def is_transposed(self, path: str) -> bool:
        """Whether the checkpoint holds this parameter as `[in, out]`."""
        return path.endswith(".weight") and trees.matches(path, self.transposed)

    def is_head(self, path: str) -> bool:
        """Whether this parameter belongs to one of the `heads`."""
        return trees.matches(path, self.heads)

    def is_unused(self, name: str) -> bool:
        """Whether the checkpoint's tensor of this name is never read."""
        return self.is_in(name, [*self.unused, *self.carried])

    def is_carried(self, name: str) -> bool:
        """Whether an export copies the checkpoint's tensor of this name."""
        return self.is_in(name, self.carried)

    def spelled_as(self, stored: Iterable[str]) -> Self:
        """Returns a copy that calls a checkpoint's tensors by these names, which they have in it."""
        return dataclasses.replace(self, spellings={self.canonical(name): name for name in stored})

    def to_read(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns those of a checkpoint's tensors that hold parameters, by canonical name, with fused ones split."""
        tensors: dict[str, Tensor] = {}
        for name, tensor in dequantized(stored).items():
            if not self.is_unused(name):
                fused = self.fusion_of(name)
                tensors |= fused.split(tensor) if fused else {name: tensor}
        return {self.canonical(name): tensor for name, tensor in tensors.items()}

    def fusion_of(self, name: str) -> Fused | None:
        """Returns the description of the checkpoint's tensor of this name, if it is a fused one."""
        return next((fused for fused in self.fused if fused.describes(name)), None)

    def written_in(self, name: str) -> str:
        """Returns the name of the fused tensor in which an export holds this one, or else the name itself."""
        for fused in self.fused:
            if holder := fused.holder(name):
                return self.spellings.get(self.canonical(holder), name)
        return name

    def canonical(self, name: str) -> str:
        """Returns one spelling for all the names that checkpoints give a tensor."""
        return _substitute(name, self.old_names).removeprefix(self.base_prefix)

    def is_in(self, name: str, patterns: Sequence[str]) -> bool:
        """Whether one of these patterns, with or without the base prefix, covers the checkpoint's tensor."""
        return trees.matches(self.canonical(name), [pattern.removeprefix(self.base_prefix) for pattern in patterns])


def _substitute(name: str, replacements: Mapping[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
