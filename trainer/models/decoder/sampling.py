"""Batched sampling from a decoder, with a key-value cache."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.trees import Tree
from trainer.errors import ConfigError, DataError
from trainer.hf import companions, hub
from trainer.models.decoder.model import Decoder, plain_batch
from trainer.models.decoder.stack import Cache

__all__ = ["generate"]

_WIDTH_STEP = 32  # Prompts are padded to a multiple of this, so that few widths are ever compiled.


def generate(
    model: Decoder,
    params: Tree,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    eos_ids: Iterable[int] = (),
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[list[int]]:
    """The tokens that follow each prompt, up to and including the first of `eos_ids`. Temperature 0 is greedy.

    `params` holds all weights, the frozen ones too. The widest dtype among them is the one computed in.
    """
    if len(prompts) == 0:
        return []
    tokens = generate_array(model, params, prompts, max_new_tokens, eos_ids, temperature, top_p, seed)
    return [[token for token in row if token >= 0] for row in np.asarray(tokens).tolist()]


def end_ids(model: Decoder) -> list[int]:
    """The tokens that end an answer, as the checkpoint's generation config or else its config names them."""
    file = companions.generation_file(model.pretrained)
    return companions.end_ids(hub.read_json(file) if file else model.source_config())


def generate_array(
    model: Decoder,
    params: Tree,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    eos_ids: Iterable[int],
    temperature: float,
    top_p: float,
    seed: int,
) -> jax.Array:
    """`generate` for use under `jit`: [prompts, max_new_tokens], with -1 after an answer's end."""
    if max_new_tokens < 1:
        raise ConfigError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    if not temperature >= 0:
        raise ConfigError(f"temperature must be 0 or more, not {temperature}.")
    if not 0 < top_p <= 1:
        raise ConfigError(f"top_p must be above 0 and at most 1, not {top_p}.")
    longest, vocab_size = max(map(len, prompts)), model.architecture.vocab_size
    model.check_length(longest + max_new_tokens - 1)
    # Padding goes on the left, so that every row writes its next token to the same slot of the cache.
    input_ids, mask = np.zeros((2, len(prompts), longest + -longest % _WIDTH_STEP), np.int32)
    for row, prompt in enumerate(prompts):
        if len(prompt) == 0 or not 0 <= min(prompt) <= max(prompt) < vocab_size:
            raise DataError(f"Prompt {row + 1} must have at least one token, and ids from 0 to {vocab_size - 1}.")
        input_ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
    ends = np.array(list(eos_ids), np.int32)
    return _generate(model, max_new_tokens, temperature, top_p, params, input_ids, mask, ends, jax.random.key(seed))


def pick(logits: jax.Array, key: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """Draws from the fewest most likely tokens whose probabilities reach `top_p`."""
    if temperature == 0:
        return logits.argmax(-1)
    logits /= temperature
    if top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(ranked)
        needed = probabilities.cumsum(-1) - probabilities < top_p
        logits = jnp.where(logits >= jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True), logits, -jnp.inf)
    return jax.random.categorical(key, logits)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _generate(
    model: Decoder,
    length: int,
    temperature: float,
    top_p: float,
    params: Tree,
    input_ids: jax.Array,
    mask: jax.Array,
    ends: jax.Array,
    key: jax.Array,
) -> jax.Array:
    """New tokens [R, length], with -1 after a row's end."""
    arch, (rows, width) = model.architecture, input_ids.shape
    next_logits: Any = functools.partial(model.apply, {"params": params}, method="next_logits")

    def emit(count: Any, logits: jax.Array, cache: Cache, tokens: jax.Array, done: jax.Array) -> Any:
        token = pick(logits, jax.random.fold_in(key, count), temperature, top_p)
        tokens = tokens.at[:, count].set(jnp.where(done, -1, token))
        return count + 1, token, cache, tokens, done | (token[:, None] == ends).any(-1)

    def step(state: Any) -> Any:
        count, token, cache, tokens, done = state
        batch = plain_batch(token[:, None]) | {"positions": mask.sum(1, keepdims=True) + count - 1}
        logits, cache = next_logits(batch, cache, width + count - 1)
        return emit(count, logits, cache, tokens, done)

    dtype = jnp.result_type(*{leaf.dtype for leaf in jax.tree.leaves(params)})
    empty = jnp.zeros((arch.depth, rows, width + length, arch.key_heads, arch.head_size), dtype)
    logits, cache = next_logits(plain_batch(input_ids, mask), Cache(empty, empty), 0)
    state = emit(0, logits, cache, jnp.full((rows, length), -1), jnp.zeros(rows, bool))
    return jax.lax.while_loop(lambda state: (state[0] < length) & ~state[-1].all(), step, state)[3]
