"""Counts the FLOPs that a decoder needs for a microbatch of NumPy arrays."""

import numpy as np

from trainer.models.decoder.architecture import Architecture
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import IGNORE_INDEX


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
