"""What a decoder costs: the FLOPs of a microbatch, and what its layers keep for the backward pass or compute again."""

import math
from collections import Counter

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from trainer.models.decoder.architecture import Architecture
from trainer.models.kernels.plain_attention import ATTENDED
from trainer.system import devices, placement
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import IGNORE_INDEX

# The results of a layer's products. Norms and activations are cheaper to redo than to store.
HEADS, MIXED, DOWN, UP, GATE = "heads", "mixed", "down", "up", "gate"

_MOSTLY_FROZEN = 0.9
_MODEST_BYTES = 2 * 2**30


def training_flops(architecture: Architecture, microbatch: TokenBatch, *, trains_weights: bool) -> float:
    seen = np.asarray(microbatch["positions"][microbatch["segment_ids"] != 0]) + 1
    scored = int((microbatch["labels"] != IGNORE_INDEX).sum())
    kinds = architecture.by_kind().values()
    with_weights = len(seen) * sum(arch.depth * _weights_used(arch) for arch in kinds)
    with_weights += architecture.width * architecture.vocab_size * scored
    with_keys = sum(_products_with_keys(arch, seen) for arch in kinds)
    # A product is made once forward, and once backward for each factor that needs a gradient.
    return 2.0 * ((3 if trains_weights else 2) * with_weights + 3 * with_keys)


def _weights_used(arch: Architecture) -> int:
    """The weights that one layer multiplies a token with."""
    attention = arch.projected_width + arch.mixed_width
    mlp = arch.mlp_matrices * arch.active_mlp_width
    return arch.width * (attention + mlp + 3 * arch.layer_input_width)


def _products_with_keys(arch: Architecture, seen: np.ndarray) -> int:
    """The multiplications in one kind's attention or mixer, for tokens that have `seen` tokens up to them."""
    if arch.mixer:
        return arch.depth * len(seen) * arch.mixer.multiplications
    return 2 * arch.heads * arch.head_size * sum(int(seen.clip(max=window).sum()) for window in arch.windows)


def kept(
    architecture: Architecture, remat: bool | None, tokens: int, dtype: DTypeLike, row_width: int
) -> tuple[str, ...]:
    """Names the values to keep when a device has this many tokens. If `remat` is None, as many as fit are kept."""
    widths = _all_widths(architecture)
    if remat is not None:
        return () if remat else tuple(widths)
    itemsize = jnp.dtype(dtype).itemsize
    inputs = sum(arch.depth * _input_width(arch) for arch in architecture.by_kind().values())
    room = _room(architecture, tokens, row_width, itemsize) / (tokens * itemsize) - inputs
    names = []
    for name, width in widths.items():
        room -= width
        if room < 0:
            break
        names.append(name)
    return tuple(names)


def describe(architecture: Architecture, names: tuple[str, ...]) -> str:
    widths = _all_widths(architecture)
    if len(names) == len(widths):
        return "no rematerialization"
    if not names:
        return "full rematerialization"
    share = sum(widths[name] for name in names) / sum(widths.values())
    return f"layers keep {share:.0%} of their products and compute the rest again"


def _all_widths(architecture: Architecture) -> dict[str, int]:
    """Returns the size of each value for one token, summed over the layers."""
    total: Counter[str] = Counter()
    for arch in architecture.by_kind().values():
        total.update({name: arch.depth * width for name, width in _widths(arch).items()})
    return {name: width for name, width in total.items() if width}


def _input_width(arch: Architecture) -> int:
    """Returns the size of what one layer always keeps for one token."""
    reused_keys = 2 * arch.key_heads * arch.head_size if arch.keys_from else 0
    return arch.width + arch.layer_input_width + reused_keys


def _widths(arch: Architecture) -> dict[str, int]:
    """Returns the size of each value for one token in one layer. The most expensive to recompute come first."""
    if arch.experts:
        outputs = arch.experts.top_k
        if arch.mlp_width:
            outputs += 1
    else:
        outputs = 1 if arch.norm_outputs else 0
    return {
        ATTENDED: 0 if arch.mixer else arch.mixed_width,
        DOWN: outputs * arch.width,
        HEADS: arch.projected_width,
        MIXED: arch.width,
        UP: arch.active_mlp_width,
        GATE: arch.active_mlp_width if arch.gated_mlp else 0,
    }


def _layer_weights(arch: Architecture) -> int:
    mlp = arch.mlp_matrices * (arch.mlp_width + (arch.experts.count * arch.experts.width if arch.experts else 0))
    attention = arch.projected_width + arch.mixed_width
    return arch.width * (attention + mlp + 2 * arch.layer_input_width)


def _room(arch: Architecture, tokens: int, row_width: int, itemsize: int) -> float:
    """Returns the bytes that are left for kept values when the rest of the pass is at its peak."""
    target, here = devices.current(), placement.current()
    # LoRA is chosen to save memory, so by default it doesn't spend much memory on speed.
    limit = _MODEST_BYTES if here.spare_bytes is None or here.frozen_share > _MOSTLY_FROZEN else math.inf
    kinds = arch.by_kind().values()
    weights = [_layer_weights(kind) for kind in kinds]
    values = max(sum(_widths(kind).values()) for kind in kinds)
    # This layer's whole weights and the next of each kind, with their gradients, and this layer's in float32 too; a
    # layer's values and their gradients.
    layer = (max(weights) + sum(weights)) * 2 * itemsize + 4 * max(weights) + 4 * tokens * values * itemsize
    # The whole table and its gradient, which is summed in float32; a chunk of logits and their gradient.
    scoring = arch.vocab_size * (arch.width * (2 * itemsize + 4) + target.score_chunk * 8)
    masks = target.mask_bytes * tokens * row_width * len(set(arch.windows))
    spare = math.inf if here.spare_bytes is None else here.spare_bytes - layer - scoring - masks
    return min(limit, target.most_kept_bytes, spare)
