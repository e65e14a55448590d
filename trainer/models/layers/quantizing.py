"""Chooses the parameters that `model.quantize` applies to."""

from collections.abc import Callable, Mapping

import jax

from trainer.core.quantized import Quantized
from trainer.errors import ConfigError
from trainer.hf.weight_names import WeightNames, is_adapter
from trainer.models.layers.weights import Held

_COLUMN_MULTIPLE = 8  # With other widths, the scales would take as much memory as NF4 saves.


def quantize(
    params: Mapping[str, jax.Array], format: str, names: WeightNames, is_trained: Callable[[str], bool]
) -> dict[str, Held]:
    """Returns the flat parameters with the matrices of linear layers and of experts quantized.

    As in bitsandbytes, token tables, routers, convolutions, norms and biases stay as they are.
    """

    def is_chosen(path: str, leaf: jax.Array) -> bool:
        *modules, name = path.split(".")
        is_matrix = leaf.ndim - names.stacked_axes(path) == 2 and (name == "weight" or "experts" in modules)
        return is_matrix and leaf.shape[-1] % _COLUMN_MULTIPLE == 0 and not (is_adapter(path) or is_trained(path))

    chosen = {path: Quantized.of(leaf, format) for path, leaf in params.items() if is_chosen(path, leaf)}
    if not chosen:
        raise ConfigError(
            "model.quantize finds nothing to quantize. It applies to experts and to trainer.models.layers.Linear "
            f"layers that are no head, and whose number of inputs is a multiple of {_COLUMN_MULTIPLE}."
        )
    return {**params, **chosen}
