"""Chooses the layers that LoRA adapts, and gives them their adapters."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from trainer.core import trees
from trainer.errors import ConfigError, suggest
from trainer.hf.weight_names import WeightNames
from trainer.models.layers.weights import LoraWeight, TableWithNewRows


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    """What LoRA trains in a model.

    Attributes:
        rank: The rank of each linear layer's update.
        scale: The factor of that update.
        targets: The ends of the layers' names, or shell-style patterns. None means every linear layer but the heads.
        token_ids: The tokens whose vectors are trained.
        tables: The paths of the tables in which those vectors are trained.
    """

    rank: int
    scale: float
    targets: Sequence[str] | None
    token_ids: tuple[int, ...]
    tables: Sequence[str]

    def add_to(self, params: Mapping[str, jax.Array], names: WeightNames, key: jax.Array) -> dict[str, jax.Array]:
        """Returns the flat parameters with new adapters, which change nothing until they are trained."""
        added = {
            layer: LoraWeight.new_leaves(params[f"{layer}.weight"], self.rank, self.scale, jax.random.fold_in(key, n))
            for n, layer in enumerate(self._layers(params, names))
        }
        if self.token_ids:
            for path in self.tables:
                added[path.removesuffix(".embedding")] = TableWithNewRows.new_leaves(params[path], self.token_ids)
        return {**params, **trees.flatten(added)}

    def _layers(self, params: Mapping[str, jax.Array], names: WeightNames) -> list[str]:
        linear = {
            path.removesuffix(".weight"): names.first_name(path).removesuffix(".weight")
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
