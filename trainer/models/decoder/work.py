"""Counts a decoder's work on a microbatch of NumPy arrays: the FLOPs that it needs, and those that TPU kernels do."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from trainer.models.decoder.architecture import Architecture
from trainer.models.kernels import choice
from trainer.models.layers.scoring import SCORING
from trainer.system import devices, placement
from trainer.tokens.batch import TokenBatch
from trainer.tokens.mask import NO_WINDOW, Tokens, distance
from trainer.tokens.scores import IGNORE_INDEX

# Splash steps through the blocks that it skips too. That is assumed to take as long as half a product of a block.
_SKIPPED_BLOCK = 0.5
_MATRIX_UNIT = 128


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
    mlp = (2 + arch.gated_mlp) * arch.active_mlp_width
    return arch.width * (attention + mlp + 3 * arch.layer_input_width)


def _products_with_keys(arch: Architecture, seen: np.ndarray) -> int:
    """The multiplications in one kind's attention or mixer, for tokens that have `seen` tokens up to them."""
    if arch.mixer:
        return arch.depth * len(seen) * arch.mixer.multiplications
    return 2 * arch.heads * arch.head_size * sum(int(seen.clip(max=window).sum()) for window in arch.windows)


def run_time_work(architecture: Architecture, microbatch: TokenBatch) -> dict[str, float]:
    """Counts the chunks that the busiest device scores, and the FLOPs of the average call of each TPU kernel on it."""
    rows, width = microbatch["labels"].shape
    row_parts = placement.size_of(placement.current().token_axes((rows, width))[0])
    scorers = placement.size_of(placement.current().token_axes((rows, width), also=("tp",))[1])
    scored = (microbatch["labels"] != IGNORE_INDEX).reshape(row_parts, -1, scorers, width // scorers).sum((1, 3))
    calls: dict[str, list[float]] = defaultdict(list)
    for arch in architecture.by_kind().values():
        for kernel, flops in _kernel_work(arch, microbatch).items():
            calls[kernel] += [flops] * arch.depth
    work = {kernel: float(np.mean(flops)) for kernel, flops in calls.items()}
    return work | {SCORING: math.ceil(scored.max() / devices.current().score_chunk)}


def _kernel_work(arch: Architecture, microbatch: TokenBatch) -> dict[str, float]:
    """The FLOPs of one call of each kernel that one kind of layer uses."""
    rows, width = microbatch["labels"].shape
    row_parts, stretches = map(placement.size_of, placement.current().token_axes((rows, width)))
    size = choice.attention_module("splash").block_size(width // stretches)
    nearest = np.stack([nearest_in_row(microbatch, row, size) for row in range(rows)])
    visited = np.mean([(nearest < window).sum(2) for window in arch.windows], axis=0)
    blocks = max(part.reshape(row_parts, -1).sum(1).max() for part in np.array_split(visited, stretches, axis=1))
    heads = arch.heads // placement.size_of(placement.dividing(("tp",), arch.heads))
    skipped = nearest.size / (row_parts * stretches) - blocks
    product = 2 * size**2 * heads * max(_MATRIX_UNIT, arch.head_size)
    work = {
        f"splash_mha_{kernel}": (blocks * products + skipped * _SKIPPED_BLOCK) * product
        for kernel, products in {"fwd": 2, "dq": 3, "dkv": 4}.items()
        if not arch.mixer
    }
    if not arch.experts:
        return work
    inner = arch.experts.width // placement.size_of(placement.dividing(("tp",), arch.experts.width))
    assignments = rows * width // (row_parts * stretches) * arch.experts.top_k
    return work | {"ragged-dot-metadata": 0, "ragged-dot": 2 * assignments * arch.width * inner}


def nearest_in_row(microbatch: TokenBatch, row: int, size: int) -> np.ndarray:
    """Computes `CausalMask.nearest` cheaply, with 0 on the diagonal, which a kernel visits even for padding.

    A block has a few runs of tokens of one example and branch. The nearest pair is a run's first and a run's last.
    """
    columns = [microbatch["segment_ids"][row], microbatch["branch_ids"][row], microbatch["positions"][row]]
    places = np.arange(len(columns[0]))
    starts = np.flatnonzero(np.diff([places // size, *columns[:2]], prepend=-1).any(0))
    tokens: list[Any] = [places, *columns]
    firsts, lasts = (Tokens(*(x[ends] for x in tokens)) for ends in (starts, np.append(starts[1:] - 1, -1)))
    nearest = np.where(np.eye(math.ceil(len(places) / size)), 0, NO_WINDOW)
    np.minimum.at(nearest, np.ix_(starts // size, starts // size), np.asarray(distance(firsts, lasts)))
    return nearest
