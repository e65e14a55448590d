"""Which token comes before each token of a packed row, in its own sequence. Convolutions and recurrences follow this.

A token's ancestors are the tokens that it could attend to, and its parent is the last of them before itself. Examples
and branches are unbroken stretches, apart from padding. So the parent is either the last token before it that is not
padding, or the last one that is in a prompt. Shapes: R rows of W tokens.
"""

import jax
import jax.numpy as jnp

from trainer.tokens.batch import PROMPT
from trainer.tokens.mask import NO_WINDOW, Tokens, distance

NOBODY = -1
"""The place of a token that doesn't exist."""


def descends(tokens: Tokens, others: Tokens) -> jax.Array:
    """Marks, for each of `tokens` [..., Q], itself and its ancestors among `others` [..., K]: [..., Q, K]."""
    return distance(tokens, others) < NO_WINDOW


def roles(tokens: Tokens) -> jax.Array:
    """Marks the tokens that are not padding, and those that are in a prompt: [..., 2]."""
    is_real = tokens.segment != 0
    return jnp.stack([is_real, is_real & (tokens.branch == PROMPT)], -1)


def latest(tokens: Tokens) -> Tokens:
    """Returns the last token in each of the two `roles` before each place, [R, W, 2], or padding if there is none."""
    places = jax.lax.cummax(jnp.where(roles(tokens), tokens.place[..., None], NOBODY), axis=1)
    places = jnp.pad(places[:, :-1], [(0, 0), (1, 0), (0, 0)], constant_values=NOBODY)
    return Tokens(*(at_places(x, jnp.arange(len(x))[:, None, None], places) for x in tokens))


def parents(tokens: Tokens) -> jax.Array:
    """Returns the place of each token's parent, [R, W]. The first token of a sequence has `NOBODY`."""
    candidates = latest(tokens)
    is_ancestor = descends(Tokens(*(x[..., None] for x in tokens)), candidates)[..., 0, :]
    return jnp.where(is_ancestor, candidates.place, NOBODY).max(-1)


def at_places(x: jax.Array, rows: jax.Array, places: jax.Array, missing: int = 0) -> jax.Array:
    """Returns `x[rows, places]`, with `missing` where the place is `NOBODY`."""
    return jnp.asarray(x).at[rows, places].get(mode="fill", fill_value=missing, wrap_negative_indices=False)
