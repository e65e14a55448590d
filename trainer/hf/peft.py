"""peft's format for adapters: reads an adapter's folder, and writes the settings of a new one."""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainer.errors import ModelError
from trainer.hf import hub, peft_experts
from trainer.hf.checkpoint import Tensor, list_tensors
from trainer.hf.weight_names import ADAPTER_TENSORS, DOWN, EXPERT_TARGETS, ROWS, WeightNames
from trainer.system import files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_PLAIN = {"peft_type": "LORA", "bias": "none", "layers_to_transform": None}
_UNIMPLEMENTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "use_dora",
    "use_qalora",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
    """A peft adapter on disk.

    Attributes:
        rank: The rank of its low-rank updates.
        alpha: Its `lora_alpha`.
        scale: The factor of those updates.
        dropout: Its `lora_dropout`.
        token_ids: The tokens whose vectors it replaces.
        expert_targets: Those of the `EXPERT_TARGETS` that it adapts.
        tensors: Its tensors, by the names that they have in transformers' model.
    """

    rank: int
    alpha: float
    scale: float
    dropout: float
    token_ids: tuple[int, ...]
    expert_targets: frozenset[str]
    tensors: Mapping[str, Tensor]

    def tensors_for(self, names: WeightNames) -> dict[str, Tensor]:
        """Returns the tensors, with factors of its own for each expert."""
        return peft_experts.split(self.tensors, self.expert_targets, self.rank, names)


def read_adapter(source: str | None) -> Adapter | None:
    """Opens the adapter with this hub name or folder. Returns None if `source` is a whole model."""
    if source is None or (folder := hub.adapter_folder(source, weights=True)) is None:
        return None
    return _read(folder.resolve(), files.stamp(folder / CONFIG), files.stamp(folder / WEIGHTS))


def modules_with(leaf: str, tensors: Collection[str]) -> list[str]:
    """Names the modules that have one of an adapter's leaves, such as `DOWN`, among these tensors."""
    suffix = f".{ADAPTER_TENSORS[leaf]}"
    return sorted(name.removesuffix(suffix) for name in tensors if name.endswith(suffix))


def saved_in_full(tensors: Collection[str]) -> list[str]:
    """Picks out the tensors that replace those of the base model. peft calls their modules `modules_to_save`."""
    return [name for name in tensors if not name.endswith(tuple(ADAPTER_TENSORS.values()))]


def adapter_config(
    tensors: Collection[str],
    *,
    base: str,
    task: str | None,
    rank: int,
    scale: float,
    dropout: float,
    transposed: bool,
    token_ids: Sequence[int],
) -> dict[str, Any]:
    """Returns the contents of `adapter_config.json` for an adapter with these tensors."""
    # An adapter gets published, so it doesn't name a folder. `hub.base_of` finds one in the run.
    if not hub.is_hub_name(base):
        base = ""
    base, _, revision = base.partition("@")
    alpha = round(scale * rank, 5)
    whole = {name.removesuffix(".weight").removesuffix(".bias") for name in saved_in_full(tensors)}
    # peft saves a sequence's `classifier` as one module, so its parts can't be listed as well.
    whole = {"classifier" if module.startswith("classifier.") else module for module in whole}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base or None,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": dropout,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "inference_mode": True,
        "target_modules": modules_with(DOWN, [name for name in tensors if not peft_experts.is_of_expert(name)]),
        "modules_to_save": sorted(whole) or None,
    }
    if parameters := peft_experts.target_parameters(tensors):
        config["target_parameters"] = parameters
    if tables := modules_with(ROWS, tensors):
        config["trainable_token_indices"] = {module: list(token_ids) for module in tables}
    return config


@functools.lru_cache(maxsize=8)
def _read(folder: pathlib.Path, *stamps: object) -> Adapter:
    """The stamps keep the cache from outliving a change to the files."""
    config = hub.read_json(folder / CONFIG)
    refused = [name for name in _UNIMPLEMENTED if config.get(name)]
    refused += [name for name, plain in _PLAIN.items() if config.get(name, plain) != plain]
    # The other initializations also change the base weights, which the adapter does not record.
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        refused.append("init_lora_weights")
    indices = config.get("trainable_token_indices") or []
    token_ids, *others = indices.values() if isinstance(indices, dict) else [indices]
    if any(ids != token_ids for ids in others):
        refused.append("trainable_token_indices")
    if not 0 <= (dropout := config.get("lora_dropout") or 0.0) < 1:
        refused.append("lora_dropout")
    expert_targets = frozenset(name.rpartition(".")[2] for name in config.get("target_parameters") or ())
    if not expert_targets.issubset(EXPERT_TARGETS):
        refused.append("target_parameters")
    if refused:
        raise ModelError(f"{folder / CONFIG} sets {refused[0]}={config[refused[0]]!r}, which is not implemented.")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    return Adapter(
        rank=rank,
        alpha=alpha,
        scale=alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
        dropout=dropout,
        token_ids=tuple(token_ids),
        expert_targets=expert_targets,
        tensors={name.removeprefix(PREFIX): tensor for name, tensor in list_tensors(folder, "adapter_model").items()},
    )
