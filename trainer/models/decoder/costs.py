"""What a decoder costs: the FLOPs of a microbatch, and what its layers keep for the backward pass or compute again."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from trainer.models.decoder.architecture import Architecture
from trainer.models.kernels.plain_attention import ATTENDED
from trainer.models.layers.vocabulary import chunk_for
from trainer.system import devices, placement
from trainer.tokens.batch import TokenBatch
from trainer.tokens.scores import IGNORE_INDEX

# The results of a layer's products. Norms and activations are cheaper to redo than to store.
HEADS, MIXED, DOWN, UP, GATE = "heads", "mixed", "down", "up", "gate"
INPUT = "layer_input"

_MODEST_BYTES = 2 * 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Savings:
    """How the layers save memory in a pass over one microbatch. None of it changes the results.

    Attributes:
        kept: The products that are kept for the backward pass. It computes the others again.
        offloads: Whether each layer's input waits for the backward pass in the host's memory.
        stretch: If set, the MLP takes so many of a row's tokens at a time.
    """

    kept: tuple[str, ...]
    offloads: bool = False
    stretch: int | None = None

    @property
    def policy(self) -> Callable[..., Any]:
        """For `jax.checkpoint` of a layer."""
        if not self.offloads:
            return jax.checkpoint_policies.save_only_these_names(*self.kept)
        return jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=self.kept,
            names_which_can_be_offloaded=[INPUT],
            offload_src="device",
            offload_dst="pinned_host",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wishes:
    """The fields of `Decoder` with these names. Each that is None is chosen from the memory."""

    remat: bool | None = None
    offload: bool | None = None
    stretch: int | None = None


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


def savings(architecture: Architecture, wishes: Wishes, tokens: int, dtype: DTypeLike, row_width: int) -> Savings:
    """Chooses for a device that has this many tokens, in rows of which the whole is `row_width` wide.

    Stretches cost almost nothing, and offloading costs transfers. So they are tried in that order, and only if the
    pass would not fit even with every layer recomputed.
    """
    target, itemsize = devices.current(), jnp.dtype(dtype).itemsize
    spare = placement.current().spare_bytes if target.has_own_memory else None

    def fits(offloads: bool, stretch: int) -> bool:
        return spare is None or _least_bytes(architecture, tokens, row_width, itemsize, offloads, stretch) <= spare

    # A short stretch reads the weights more often, so it comes after a long one.
    stretches = [wishes.stretch] if wishes.stretch else [target.row_tokens, target.row_tokens // 4]
    offloadings = [False, True] if wishes.offload is None else [wishes.offload]
    choices = [(offloadings[0], wishes.stretch or row_width), *itertools.product(offloadings, stretches)]
    offloads, stretch = next((choice for choice in choices if fits(*choice)), choices[-1])
    names = kept(architecture, wishes.remat, tokens, dtype, row_width)
    if stretch >= min(tokens, row_width):
        return Savings(kept=names, offloads=offloads)
    # A stretch's products are gone when the next one begins.
    return Savings(
        kept=tuple(name for name in names if name not in (DOWN, UP, GATE)), offloads=offloads, stretch=stretch
    )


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


def describe(architecture: Architecture, chosen: Savings) -> list[str]:
    choices = [_describe_kept(architecture, chosen.kept)]
    if chosen.stretch:
        choices.append(f"the MLP takes up to {chosen.stretch:,} tokens of a row at a time")
    if chosen.offloads:
        choices.append("the layers' inputs wait in the host's memory")
    return choices


def _describe_kept(architecture: Architecture, names: tuple[str, ...]) -> str:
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
    limit = _MODEST_BYTES if here.spare_bytes is None or here.is_mostly_frozen else math.inf
    kinds = arch.by_kind().values()
    weights = [_layer_weights(kind) for kind in kinds]
    values = max(sum(_widths(kind).values()) for kind in kinds)
    # This layer's whole weights and the next of each kind, with their gradients, and this layer's in float32 too; a
    # layer's values and their gradients.
    layer = (max(weights) + sum(weights)) * 2 * itemsize + 4 * max(weights) + 4 * tokens * values * itemsize
    # The whole table and its gradient, which is summed in float32; a chunk of logits and their gradient.
    scoring = arch.vocab_size * (arch.width * (2 * itemsize + 4) + target.score_chunk * 8)
    masks = target.mask_bytes * tokens * row_width * len(set(arch.windows))
    spare = math.inf if here.spare_bytes is None else here.spare_bytes - here.reserve_bytes - layer - scoring - masks
    return min(limit, target.most_kept_bytes, spare)


def _least_bytes(arch: Architecture, tokens: int, row_width: int, itemsize: int, offloads: bool, stretch: int) -> float:
    """Returns the peak of a pass that keeps only the layers' inputs. Unlike `_room`, it aims to be close, not safe."""
    target, kinds = devices.current(), arch.by_kind().values()
    in_mlp = min(tokens, stretch * math.ceil(tokens / row_width))
    inputs = 0 if offloads else tokens * sum(kind.depth * _input_width(kind) for kind in kinds)
    # One layer's values and their gradients.
    attention = max(2 * tokens * (kind.projected_width + kind.mixed_width + 2 * kind.width) for kind in kinds)
    mlp = max(2 * in_mlp * (kind.mlp_matrices - 1) * kind.active_mlp_width for kind in kinds)
    layer = (attention + mlp + max(map(_layer_weights, kinds))) * itemsize
    scoring = arch.vocab_size * chunk_for(arch.vocab_size) * 8 + 3 * tokens * arch.width * itemsize
    if not placement.current().is_mostly_frozen:
        scoring += arch.vocab_size * arch.width * 4
    return inputs * itemsize + max(layer, scoring) + target.mask_bytes * tokens * row_width * len(set(arch.windows))
