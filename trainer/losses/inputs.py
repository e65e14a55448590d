"""Reading what models return and what batches hold, with errors that say what is missing."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.states import expand_mask
from trainer.errors import ConfigError, suggest
from trainer.tokens.scores import TokenScores

__all__ = ["column", "entry", "scores_or_logits", "spread", "zero_unless"]


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def entry(holder: Any, name: str) -> Any:
    """A mapping's item or an object's attribute, or `None`."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def column(batch: Any, name: str) -> jax.Array:
    """A column that the batch must have."""
    if (values := entry(batch, name)) is None:
        raise ConfigError(f"the batch has no {name!r}. {suggest(name, batch if isinstance(batch, Mapping) else ())}")
    return jnp.asarray(values)


def scores_or_logits(preds: Any) -> TokenScores | jax.Array:
    """What a language model says of its tokens: the output itself, or its `scores` or `logits`."""
    for found in (preds, entry(preds, "scores")):
        if isinstance(found, TokenScores):
            return found
    for found in (preds, entry(preds, "logits")):
        if is_array(found):
            return jnp.asarray(found)
    raise ConfigError(
        f"the model returned a {type(preds).__name__} with neither `scores` nor `logits`. "
        "Point this loss's `preds` at the logits, as in preds='preds[0]'."
    )


def spread(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """A mask over the leading axes of `shape` as float32 weights of that shape. No mask gives ones."""
    try:
        return jnp.broadcast_to(expand_mask(1 if mask is None else mask, shape), shape).astype(jnp.float32)
    except ValueError as error:
        raise ConfigError(f"{error}.") from None


def zero_unless(counted: jax.Array, values: Any) -> jax.Array:
    """Float32 `values`, zeroed *before* any arithmetic, which keeps a masked NaN out of the gradient too."""
    return jnp.where(counted, jnp.asarray(values, jnp.float32), 0)
