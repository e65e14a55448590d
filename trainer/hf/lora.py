"""Low-rank adapters: three leaves beside a `Linear` weight, and peft's format for them."""

import dataclasses
import math
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core import trees
from trainer.errors import ConfigError, ModelError, suggest
from trainer.hf import hub, layerwise
from trainer.hf.weight_names import WeightNames

PEFT_PREFIX = "base_model.model."
DOWN, UP, SCALE = "lora_A", "lora_B", "lora_scale"

_PLAIN = {"peft_type": "LORA", "bias": "none", "layers_to_transform": None}
_UNIMPLEMENTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    """Adds `scale * B @ A` to the weights of the target layers."""

    rank: int
    scale: float
    targets: Sequence[str] | None
    """Ends of the layers' names, or shell-style patterns. None stands for every linear layer but the heads."""

    def add_to(self, params: Mapping[str, Any], names: WeightNames, key: jax.Array) -> dict[str, Any]:
        """Flat parameters with fresh adapters, which change nothing until they are trained."""
        extended = dict(params)
        for number, layer in enumerate(self._layers(params, names)):
            *stack, outputs, inputs = params[f"{layer}.weight"].shape
            bound = inputs**-0.5
            shape = (*stack, self.rank, inputs)
            extended[f"{layer}.{DOWN}"] = jax.random.uniform(
                jax.random.fold_in(key, number), shape, None, -bound, bound
            )
            extended[f"{layer}.{UP}"] = jnp.zeros((*stack, outputs, self.rank))
            extended[f"{layer}.{SCALE}"] = jnp.full(stack, self.scale, jnp.float32)
        return extended

    def _layers(self, params: Mapping[str, Any], names: WeightNames) -> list[str]:
        linear = {
            path.removesuffix(".weight"): names.name(path, (0,) * names.stacked_axes(path)).removesuffix(".weight")
            for path, leaf in sorted(params.items())
            if path.endswith(".weight") and leaf.ndim == names.stacked_axes(path) + 2 and not names.is_head(path)
        }
        if self.targets is None:
            return [layer for layer in linear if not trees.matches(layer, names.no_lora)]
        chosen: set[str] = set()
        for target in self.targets:
            patterns = [target, f"*.{target}"]
            found = {layer for layer, name in linear.items() if any(trees.matches(n, patterns) for n in (layer, name))}
            if not found:
                choices = sorted({name.rpartition(".")[2] for name in linear.values()})
                raise ConfigError(
                    f"model.lora_targets: no linear layer is named {target!r}. {suggest(target, choices)}"
                )
            chosen |= found
        return sorted(chosen)


def is_adapter(path: str) -> bool:
    return path.rpartition(".")[2] in (DOWN, UP, SCALE)


def is_adapter_tensor(name: str) -> bool:
    return is_adapter(name.removesuffix(".weight"))


def parts(params: Mapping[str, Any], path: str) -> list[Any]:
    """The parameter at `path`, followed by the three leaves of its adapter if it has one."""
    adapter = (f"{path.removesuffix('.weight')}.{leaf}" for leaf in (DOWN, UP, SCALE))
    return [params[name] for name in (path, *adapter) if name in params]


def merge(weight: np.ndarray, down: np.ndarray, up: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """One layer's weight with its adapter added in. In float64, the order of the sums doesn't reach the result."""
    merged = (float(scale) * up.astype(np.float64)) @ down.astype(np.float64)
    merged += weight
    return merged.astype(np.float32)


def read_peft_config(folder: pathlib.Path) -> Lora:
    """An adapter's rank and scale. Its targets are whichever layers it has tensors for."""
    path = folder / "adapter_config.json"
    config = hub.read_json(path)
    refused = [name for name in _UNIMPLEMENTED if config.get(name)]
    refused += [name for name, plain in _PLAIN.items() if config.get(name, plain) != plain]
    # The other initializations also change the base weights, which the adapter does not record.
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        refused.append("init_lora_weights")
    if refused:
        raise ModelError(f"{path} sets {refused[0]}={config[refused[0]]!r}, which is not implemented.")
    rank = config.get("r", 8)
    scale = config.get("lora_alpha", 8) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Lora(rank=rank, scale=scale, targets=None)


def peft_config(params: Mapping[str, Any], names: WeightNames, base: str) -> dict[str, Any]:
    """The `adapter_config.json` for flat parameters, but for `peft_modules`. Every process must call this."""
    layer = next(path for path in params if path.endswith(DOWN)).removesuffix(f".{DOWN}")
    rank = params[f"{layer}.{DOWN}"].shape[-2]
    base, _, revision = base.partition("@") if hub.is_hub_name(base) else (base, "", "")
    scales = params[f"{layer}.{SCALE}"]
    alpha = round(float(layerwise.gather(scales, (0,) * scales.ndim)) * rank, 5)
    return {
        "peft_type": "LORA",
        "task_type": names.peft_task,
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": names.is_transposed(f"{layer}.weight"),
        "inference_mode": True,
    }


def peft_modules(tensors: Collection[str]) -> dict[str, Any]:
    """The entries of `adapter_config.json` that list the modules of an adapter with these tensors."""
    adapted = [name.removesuffix(f".{DOWN}.weight") for name in tensors if name.endswith(f".{DOWN}.weight")]
    whole = {name.removesuffix(".weight").removesuffix(".bias") for name in tensors if not is_adapter_tensor(name)}
    return {"target_modules": sorted(adapted), "modules_to_save": sorted(whole) or None}
