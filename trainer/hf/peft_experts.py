"""peft's form of an adapter on experts, which it calls `target_parameters`.

peft adapts the two tensors in which transformers holds a layer's experts, and joins all experts' factors: `lora_A` is
`[experts * rank, inputs]` and `lora_B` is `[outputs, rank * experts]`. The names don't say which tensor is adapted. If
both are, the adapter of `gate_up_proj` lies inside that of `down_proj`, as its `base_layer`.

Here each expert has factors of its own, such as `experts.3.gate_up_proj.lora_B.weight`, and the rows of that one are
first the gate's and then those that go up.
"""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from trainer.errors import ModelError
from trainer.hf.checkpoint import Tensor, Window
from trainer.hf.weight_names import DOWN, EXPERT_TARGETS, GATE_UP_PROJ, WeightNames

_JOINED = re.compile(r"(?P<module>.*\.experts)(?P<nested>\.base_layer)?\.(?P<leaf>lora_[AB])\.weight")
_OF_ONE = re.compile(r"(?P<module>.*\.experts)\.\d+\.(?P<target>gate_up_proj|down_proj)\.(?P<leaf>lora_[AB])\.weight")


def is_of_expert(name: str) -> bool:
    """Whether a tensor of this name is one expert's factor."""
    return _OF_ONE.fullmatch(name) is not None


def target_parameters(names: Collection[str]) -> list[str]:
    """Returns peft's setting for an adapter with these tensors, in which each expert has its own."""
    return sorted({f"experts.{found['target']}" for name in names if (found := _OF_ONE.fullmatch(name))})


def join(tensors: Mapping[str, np.ndarray], names: WeightNames) -> dict[str, np.ndarray]:
    """Returns an adapter's tensors as peft stores them. The experts must come in order."""
    has_both = len(target_parameters(tensors)) > 1
    joined, factors = {}, defaultdict(list)
    for name, tensor in tensors.items():
        if found := _OF_ONE.fullmatch(name):
            factors[found.groups()].append(tensor)
        else:
            joined[name] = tensor
    for (module, target, leaf), parts in factors.items():
        whole = np.concatenate(parts) if leaf == DOWN else np.stack(parts, -1).reshape(len(parts[0]), -1)
        if leaf != DOWN and _takes_turns(target, names):
            whole = np.stack(np.split(whole, 2), 1).reshape(whole.shape)
        nested = ".base_layer" if has_both and target == GATE_UP_PROJ else ""
        joined[f"{module}{nested}.{leaf}.weight"] = whole
    return joined


def split(stored: Mapping[str, Tensor], targets: Collection[str], rank: int, names: WeightNames) -> dict[str, Tensor]:
    """The reverse of `join`, for an adapter with these of the `EXPERT_TARGETS`. Nothing is read yet."""
    # A layer's experts are loaded one after another, so each tensor is then read once.
    read_whole = functools.lru_cache(maxsize=1)(lambda tensor: tensor.read(()))
    tensors = {}
    for name, whole in stored.items():
        if not targets or not (found := _JOINED.fullmatch(name)):
            tensors[name] = whole
            continue
        target = GATE_UP_PROJ if found["nested"] else max(targets, key=EXPERT_TARGETS.index)
        axis = 0 if found["leaf"] == DOWN else 1
        if len(whole.shape) != 2 or whole.shape[axis] % rank:
            raise ModelError(f"{whole.file}: {name} has shape {whole.shape}, which can't hold factors of rank {rank}.")
        count = whole.shape[axis] // rank
        for expert in range(count):
            tensors[f"{found['module']}.{expert}.{target}.{found['leaf']}.weight"] = _Factor(
                file=whole.file,
                name=whole.name,
                shape=(whole.shape[0], rank) if axis else (rank, whole.shape[1]),
                dtype=whole.dtype,
                read_whole=functools.partial(read_whole, whole),
                part=np.s_[:, expert::count] if axis else np.s_[expert * rank : (expert + 1) * rank, :],
                takes_turns=axis == 1 and _takes_turns(target, names),
            )
    return tensors


def _takes_turns(target: str, names: WeightNames) -> bool:
    """Whether the rows of the gate and of the projection that goes up alternate, as in gpt-oss."""
    return any(fused.interleaved for fused in names.fused if fused.name == target)


@dataclasses.dataclass(frozen=True)
class _Factor(Tensor):
    """One expert's part of a joined factor. Its `name` is that of the whole tensor."""

    read_whole: Callable[[], np.ndarray]
    part: Window
    takes_turns: bool

    def read(self, window: Window) -> np.ndarray:
        factor = self.read_whole()[self.part]
        if self.takes_turns:
            factor = np.concatenate([factor[::2], factor[1::2]])
        return factor[window]
