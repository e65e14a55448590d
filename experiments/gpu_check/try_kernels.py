"""Compares each fused kernel of this device with the plain path, and times attention. Usage: try_kernels.py WIDTH"""

import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np

from trainer.models.kernels import choice
from trainer.system import devices
from trainer.tokens.mask import NO_WINDOW, CausalMask


def attention_milliseconds(name, width, head_size):
    """Forward and backward, on a row of five pairs, with 32 query heads and 8 key heads at full width."""
    places, example = np.arange(width)[None], width // 5
    branches = 3 * (places % example) // example
    positions = places % example - (branches == 2) * (example // 3)
    tokens = {"segment_ids": 1 + places // example, "branch_ids": branches, "positions": positions}
    module, key_heads = choice.attention_module(name), max(1, width // 512)
    shapes = [(1, width, heads, head_size) for heads in (4 * key_heads, key_heads, key_heads)]
    inputs = [jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) / 3 for shape in shapes]
    prepared = jax.jit(lambda tokens: module.prepare(CausalMask.create(tokens), NO_WINDOW))(tokens)
    run = jax.jit(jax.value_and_grad(lambda inputs, prepared: module.attend(*inputs, prepared).astype("float32").sum()))
    return 1e3 * min(timeit.repeat(lambda: jax.block_until_ready(run(inputs, prepared)), number=1, repeat=5))


def report(title, trial, *arguments, timed=None):
    """Says whether the kernel ran and agreed."""
    try:
        error = trial(devices.current(), *arguments)
        pace = f"; {attention_milliseconds(*timed):.2f} ms" if timed else ""
    except Exception as problem:
        print(f"  {title}: FAILED: {str(problem).strip()[:500]}", flush=True)
        return False
    agrees = error < choice.MOST_RELATIVE_ERROR
    print(f"  {title}: {'agrees' if agrees else 'DIFFERS'}, with a relative error of {error:.1e}{pace}", flush=True)
    return agrees


def main(width):
    target, results = devices.current(), []
    print(f"Kernels on {target.kind}, with JAX {jax.__version__}{', interpreted' * target.interprets}:")
    for head_size in (16,) if target.interprets else (64, 128):
        for name in target.attention_kernels[:-1] or ("triton",):
            title, case = f"{name} attention, heads of {head_size}", (name, jnp.bfloat16, head_size, 4)
            results.append(report(title, choice.attention_trial, *case, timed=(name, width, head_size)))
        print(f"  plain attention, heads of {head_size}: {attention_milliseconds('plain', width, head_size):.2f} ms")
    for name in target.grouped_kernels[:-1] or ("triton",):
        results.append(report(f"{name} grouped product", choice.grouped_trial, name, jnp.bfloat16, width // 2, width))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1])))
