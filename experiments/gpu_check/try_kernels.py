"""Names the card, compares each fused kernel with the plain path, and times attention. A CPU interprets them."""

import importlib.metadata
import itertools
import os
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from stage import FAILED, MEASURED, SKIPPED, serve

from trainer.core.quantized import FORMATS
from trainer.models.kernels import choice
from trainer.system import devices, runtime
from trainer.tokens.mask import NO_WINDOW, CausalMask

_LIBRARIES = ("jax", "flax", "transformers", "torch", "trl")
_QUERIES_FOR_A_KEY = 4


def card(stage):
    runtime.claim_gpus()  # As a launch does.
    target = devices.current()
    installed = {each.name: each.version for each in reversed([*importlib.metadata.distributions()])}
    versions = ", ".join(f"{name} {installed[name]}" for name in _LIBRARIES if name in installed)
    allocator = {name: value for name, value in os.environ.items() if name.endswith("_CLIENT_MEM_FRACTION")}
    stage.record(
        MEASURED,
        f"{target.kind} with {target.memory_bytes / 1e9:.1f} GB for a run; {os.cpu_count()} cores; {versions}",
        card={"platform": target.local_device.platform, "bytes": target.memory_bytes, "allocator": allocator},
    )


def attention(stage):
    """The preferred kernel, with the heads of Llama, Qwen3, Gemma 3 and Gemma 4, and as gpt-oss and Gemma 2 use it."""
    sizes = stage.sizes.head_sizes
    for name in _fused(stage, "attention")[:1]:
        for size in sizes:
            _try_attention(stage, name, size)
        _try_attention(stage, name, sizes[0], sinks=True)
        _try_attention(stage, name, sizes[:3][-1], cap=True)


def fallbacks(stage):
    """The kernels that a run takes if the preferred one fails."""
    for name in _fused(stage, "attention")[1:]:
        for size in stage.sizes.head_sizes[:2]:
            _try_attention(stage, name, size)


def products(stage):
    for name in _fused(stage, "grouped"):
        for (inputs, outputs), format in itertools.product(stage.sizes.matrices, (None, *FORMATS)):
            title = f"{name} grouped product, from {inputs} to {outputs} in {format or 'bfloat16'}"
            _try(stage, title, choice.grouped_trial, name, jnp.bfloat16, inputs, outputs, format)


def timing(stage):
    """Forward and backward, on a row of five pairs. If a run is slow, this says whether attention is the cause."""
    width = stage.sizes.long_row // 2
    for size in stage.sizes.head_sizes[:2]:
        for name in (*_fused(stage, "attention"), "plain"):
            milliseconds = 1e3 * _attention_seconds(name, width, size)
            text = f"{name}, {width:,} tokens and heads of {size}: {milliseconds:.2f} ms"
            stage.record(MEASURED, text, milliseconds=milliseconds)


def _fused(stage, job):
    target = devices.current()
    names = ("triton",) if target.interprets else getattr(target, f"{job}_kernels")[:-1]
    if not names:
        stage.record(SKIPPED, f"this card has no fused {job} kernel")
    return names


def _try_attention(stage, name, size, *, sinks=False, cap=False):
    title = f"{name} attention, heads of {size}" + (" with sinks" if sinks else " with a cap" if cap else "")
    _try(stage, title, choice.attention_trial, name, jnp.bfloat16, size, _QUERIES_FOR_A_KEY, sinks, cap)


def _try(stage, title, trial, *arguments):
    try:
        error = trial(devices.current(), *arguments)
    except Exception as problem:  # The next kernel may still work.
        stage.record(FAILED, f"{title}: {str(problem).strip()[:1000]}")
    else:
        stage.expect(error < choice.MOST_RELATIVE_ERROR, f"{title}: off by {error:.1e}", error=error)


def _attention_seconds(name, width, head_size):
    places, example = np.arange(width)[None], width // 5
    branches = 3 * (places % example) // example
    positions = places % example - (branches == 2) * (example // 3)
    tokens = {"segment_ids": 1 + places // example, "branch_ids": branches, "positions": positions}
    module, key_heads = choice.attention_module(name), max(1, width // 512)
    shapes = [(1, width, heads, head_size) for heads in (_QUERIES_FOR_A_KEY * key_heads, key_heads, key_heads)]
    inputs = [jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) / 3 for shape in shapes]
    prepared = jax.jit(lambda tokens: module.prepare(CausalMask.create(tokens), NO_WINDOW))(tokens)
    run = jax.jit(jax.value_and_grad(lambda inputs, prepared: module.attend(*inputs, prepared).astype("float32").sum()))
    return min(timeit.repeat(lambda: jax.block_until_ready(run(inputs, prepared)), number=1, repeat=5))


if __name__ == "__main__":
    serve(card, attention, fallbacks, products, timing)
