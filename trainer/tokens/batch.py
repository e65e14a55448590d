"""The packed token batch: its columns, and the masks that models and losses derive from them.

A batch has R rows of W tokens. Each row holds up to E examples side by side, and the place of an example in its row
is its *slot*. The tokens of a preference pair fall into three *branches*: the prompt and the two completions.
A group of sampled completions has a branch for each of them.

In a *tree*, the examples of a row also share the tokens that they start with. A shared token lies in the first example
that has it, and the later ones hold only what follows. It is never a target.
"""

from collections.abc import Mapping
from typing import TypedDict

import jax
import jax.numpy as jnp

from trainer.tokens.scores import IGNORE_INDEX

PROMPT, CHOSEN, REJECTED = 0, 1, 2


class TokenBatch(TypedDict, total=False):
    """One microbatch of packed examples.

    It is an ordinary dictionary, with NumPy arrays on the host. A pipeline gives the columns that its task needs,
    and may add its own.

    Attributes:
        segment_ids: `[R, W]`. One more than the slot of the token's example, or 0 for padding.
        example_mask: `[R, E]`. Whether the slot holds an example.
        example_ids: `[R, E]`. The number of the example in its data set.
        input_ids: `[R, W]`. The tokens. A pair is its prompt, its chosen completion and then its rejected one.
        positions: `[R, W]`. The token's position in its sequence. Both completions continue from the prompt.
        branch_ids: `[R, W]`. `CHOSEN` or `REJECTED` in a pair's completions, 1 to G in a group's, and else `PROMPT`.
        labels: `[R, W]`. The token's own id or tag if it is trained on, and otherwise -100. Labels are not shifted.
        lookback: `[R, W]`. How many places before the token lies the hidden state that predicts it.
        reach: `[R, W]`. In a tree, how many tokens of the row's later examples descend from the token.
        uses: `[R, W]`. In a tree, how many examples go through the token.
        temperature: `[R, W]`. Divides the logits that a decoder scores. With it, the scores include the entropy.
        is_sample: `[R, W]`. In distillation, whether the model wrote the token itself. `CausalLM` leaves those out.
        token_type_ids: `[R, W]`. For an encoder, which of an example's two texts the token belongs to.
        text_numbers: `[R, W]`. For embeddings, which of its example's T texts the token belongs to.
        text_ids: `[R, E, T, 2]`. A hash of each of those texts, in two halves. It is 0 where there is no text.
        context_span: `[R, E, 2]`. For a question, where its context starts and stops among the example's tokens.
        encoder_input_ids: `[R, W]`. For an encoder-decoder, the prompts. Its decoder's columns may be narrower.
        encoder_segment_ids: `[R, W]`. The `segment_ids` of those prompts.
        pixels: `[R, T, S, S, 3]`. For each token of the row's distinct images, its square of pixels as bytes.
        image_grid: `[R, T, 4]`. That token's row and column in its image or tile, and how many of each there are.
        image_buffers: `[R, N, L]`. One more than the indexes along T that the encoder takes together, and then zeros.
        encoded_images: `[R, T, F]`. What a frozen encoder gave for the `pixels`, if that is already known.
        feature_ids: `[R, W]`. One more than the index along T of what replaces the token, or 0 for text.
        rotary_offsets: `[R, W, 3]`. What to add to `positions` for the time, the row and the column of Qwen's rotary
            embedding.
        label_vision_mask: `[R, W]`. Whether the label is an image code.
    """

    segment_ids: jax.Array
    example_mask: jax.Array
    example_ids: jax.Array
    input_ids: jax.Array
    positions: jax.Array
    branch_ids: jax.Array
    labels: jax.Array
    lookback: jax.Array
    reach: jax.Array
    uses: jax.Array
    temperature: jax.Array
    is_sample: jax.Array
    token_type_ids: jax.Array
    text_numbers: jax.Array
    text_ids: jax.Array
    context_span: jax.Array
    encoder_input_ids: jax.Array
    encoder_segment_ids: jax.Array
    pixels: jax.Array
    image_grid: jax.Array
    image_buffers: jax.Array
    encoded_images: jax.Array
    feature_ids: jax.Array
    rotary_offsets: jax.Array
    label_vision_mask: jax.Array


def plain_batch(input_ids: jax.Array, attention_mask: jax.Array | None = None) -> TokenBatch:
    """Makes a decoder's input from one sequence in each row, `[R, W]`. Positions don't count the padding."""
    present = (jnp.ones(input_ids.shape) if attention_mask is None else attention_mask != 0).astype(jnp.int32)
    return {
        "input_ids": input_ids,
        "segment_ids": present,
        "branch_ids": jnp.full_like(present, PROMPT),
        "positions": jnp.maximum(present.cumsum(1) - 1, 0),
    }


def slot_mask(batch: TokenBatch) -> jax.Array:
    """Marks the tokens of the example in each slot: `[R, E, W]`."""
    return batch["segment_ids"][..., None, :] == jnp.arange(1, batch["example_mask"].shape[-1] + 1)[:, None]


def only_example(batch: Mapping[str, jax.Array], index: jax.Array) -> dict[str, jax.Array]:
    """Turns every example into padding but one, which has `index` examples before it in the microbatch."""
    present = batch["example_mask"]
    kept = present & (present.ravel().cumsum().reshape(present.shape) == index + 1)
    alone = {**batch, "example_mask": kept}
    for name in {"segment_ids", "encoder_segment_ids"} & batch.keys():
        is_own = jnp.take_along_axis(jnp.pad(kept, [(0, 0), (1, 0)]), batch[name], axis=1)
        alone[name] = jnp.where(is_own, batch[name], 0)
    if "labels" in batch and "segment_ids" in batch and batch["labels"].shape == batch["segment_ids"].shape:
        alone["labels"] = jnp.where(alone["segment_ids"] != 0, batch["labels"], IGNORE_INDEX)
    if "concatenated_labels" in batch:  # Padded pairs have a row for each sequence.
        alone["concatenated_labels"] = jnp.where(jnp.tile(kept, 2)[:, None], batch["concatenated_labels"], IGNORE_INDEX)
    return alone


def completion_mask(batch: TokenBatch, *, with_prompt: bool = False) -> jax.Array:
    """Marks the tokens of the chosen and of the rejected completion of the pair in each slot: `[R, E, 2, W]`."""
    branches = batch["branch_ids"][..., None, None, :]
    in_branch = branches == jnp.array([[CHOSEN], [REJECTED]])
    if with_prompt:
        in_branch |= branches == PROMPT
    return slot_mask(batch)[..., None, :] & in_branch


def longest_sequences(stretch: TokenBatch, batch: TokenBatch) -> jax.Array:
    """Returns, for each token in a stretch of the rows, the length of its example's longest sequence."""
    in_example = same_example(stretch["segment_ids"], batch["segment_ids"])
    return jnp.where(in_example, batch["positions"][:, None] + 1, 0).max(-1)


def same_example(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Given segment ids `[R, Q]` and `[R, K]`, marks the pairs in one example: `[R, Q, K]`. Padding is in none."""
    return (queries[:, :, None] == keys[:, None]) & (keys[:, None] != 0)
