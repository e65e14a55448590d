"""Which token comes before each token of a packed row, in its own sequence. Convolutions and recurrences follow this.

A token's ancestors are the tokens that it could attend to, and its parent is the last of them before itself.
Shapes: R rows of W tokens.
"""

import jax
import jax.numpy as jnp

from trainer.tokens.batch import TokenBatch
from trainer.tokens.mask import NO_WINDOW, Tokens, distance

NOBODY = -1
"""The place of a token that doesn't exist."""


def descends(tokens: Tokens, others: Tokens) -> jax.Array:
    """Marks, for each of `tokens` [..., Q], itself and its ancestors among `others` [..., K]: [..., Q, K]."""
    return distance(tokens, others) < NO_WINDOW


def parents(tokens: Tokens) -> jax.Array:
    """Returns the place of each token's parent, [R, W]. The first token of a sequence has `NOBODY`."""
    places = jnp.broadcast_to(jnp.arange(tokens.end.shape[1]), tokens.end.shape)
    return jnp.where(tokens.is_real, _last_reaching(tokens.end, before=places, place=places), NOBODY)


def most_open(batch: TokenBatch) -> int:
    """The most tokens before any place that have a child from there on.

    They are the latest token, the end of its prompt, and forks between examples. A tree has the branch with more
    examples last, so each fork that is still open at least halves the number of examples that the place can be in.
    """
    return 1 + batch["example_mask"].shape[-1].bit_length() if "reach" in batch else 2


def open_at(tokens: Tokens, places: jax.Array, count: int) -> jax.Array:
    """Returns the tokens before each of N `places` that have a child from there on, latest first: [R, N, count]."""
    rows, width = tokens.end.shape
    child_ends = jnp.zeros_like(tokens.end).at[jnp.arange(rows)[:, None], parents(tokens)]
    after_last_child = child_ends.max(jnp.arange(width) + 1, mode="drop", wrap_negative_indices=False)
    places = jnp.broadcast_to(places, (rows, len(places)))

    def earlier(before: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        found = _last_reaching(after_last_child, before, places)
        return found, found

    return jnp.moveaxis(jax.lax.scan(earlier, places, length=count)[1], 0, -1)


def at_places(x: jax.Array, rows: jax.Array, places: jax.Array, missing: int = 0) -> jax.Array:
    """Returns `x[rows, places]`, with `missing` where the place is `NOBODY`."""
    return jnp.asarray(x).at[rows, places].get(mode="fill", fill_value=missing, wrap_negative_indices=False)


def _last_reaching(ends: jax.Array, before: jax.Array, place: jax.Array) -> jax.Array:
    """Returns the last index below `before` [R, N] whose entry in `ends` [R, W] is above `place`, or `NOBODY`."""
    spans = [2**power for power in range(ends.shape[1].bit_length())]
    greatest = [jnp.asarray(ends)]  # For each span, the greatest of so many entries up to each index.
    for span in spans[:-1]:
        greatest.append(jnp.maximum(greatest[-1], jnp.pad(greatest[-1][:, :-span], [(0, 0), (span, 0)])))
    found, rows = before - 1, jnp.arange(len(ends))[:, None]
    for span, table in zip(spans[::-1], greatest[::-1], strict=True):
        found -= span * (at_places(table, rows, found) <= place)
    return jnp.maximum(found, NOBODY)
