"""The preference losses: each is a small function from `Pairs` to a loss per pair. Add one by adding a row."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid

from trainer.losses.preference.pairs import Completions, Pairs

# Keeps the odds of a completion with probability 1, such as an empty one, finite.
_HIGHEST_LOG_PROB = -1e-7


@dataclasses.dataclass(frozen=True)
class PairLoss:
    """A preference loss's function, together with what it needs.

    Attributes:
        function: Takes `Pairs`, and returns the losses `[N]`, or those and a dictionary of metrics.
        coupled: Whether a pair's loss depends on other pairs. The function is then given those of the whole update.
            That is also so if it calls `Pairs.mean` or `Pairs.same_rank`.
        reference_free: Whether it works without a reference, so that none is scored.
        adds_sft: Whether the chosen completions' mean negative log-likelihood per token is added to the loss.
        smoothed: Whether it reads `pairs.label_smoothing`.
        options: The fields of `DPO` that it takes as keyword arguments.
    """

    function: Callable[..., Any]
    _: dataclasses.KW_ONLY
    coupled: bool = False
    reference_free: bool = False
    adds_sft: bool = False
    smoothed: bool = True
    options: tuple[str, ...] = ()

    def __call__(self, pairs: Pairs, **options: Any) -> Any:
        """Calls `function`."""
        return self.function(pairs, **options)


def pair_loss(**needs: Any) -> Callable[[Callable[..., Any]], PairLoss]:
    """Declares what your own preference loss needs.

    Args:
        **needs: Fields of `PairLoss`, such as `coupled=True`.

    Returns:
        A decorator that turns the function into a `PairLoss`.

    Example:
        >>> @trainer.losses.pair_loss(reference_free=True)
        ... def ranking(pairs):
        ...     return jax.nn.relu(1 - pairs.chosen.log_prob + pairs.rejected.log_prob)
        >>> trainer.losses.DPO(loss_type=ranking).needs_reference
        False
    """
    return functools.partial(PairLoss, **needs)


def _logistic(z: jax.Array, smoothing: float) -> jax.Array:
    return -(1 - smoothing) * log_sigmoid(z) - smoothing * log_sigmoid(-z)


def _rewards(pairs: Pairs) -> tuple[jax.Array, jax.Array]:
    return pairs.beta * pairs.chosen.log_ratio, pairs.beta * pairs.rejected.log_ratio


def _gap_per_token(pairs: Pairs) -> jax.Array:
    return pairs.chosen.per_token(pairs.chosen.log_ratio) - pairs.rejected.per_token(pairs.rejected.log_ratio)


def _log_odds(side: Completions) -> jax.Array:
    log_prob = jnp.minimum(side.per_token(side.log_prob), _HIGHEST_LOG_PROB)
    return log_prob - jnp.log(-jnp.expm1(log_prob))


def dpo(pairs: Pairs) -> jax.Array:
    return _logistic(pairs.margin, pairs.label_smoothing)


def hinge(pairs: Pairs) -> jax.Array:
    return jax.nn.relu(1 - pairs.margin)


def ipo(pairs: Pairs, ipo_per_token: bool) -> jax.Array:
    gap = _gap_per_token(pairs) if ipo_per_token else pairs.chosen.log_ratio - pairs.rejected.log_ratio
    return (gap - 0.5 / pairs.beta) ** 2


def kto_pair(pairs: Pairs) -> jax.Array:
    chosen, rejected = _rewards(pairs)
    chosen_kl, rejected_kl = jax.nn.relu(pairs.mean(chosen)), jax.nn.relu(pairs.mean(rejected))
    return (sigmoid(rejected_kl - chosen) + sigmoid(rejected - chosen_kl)) / 2


def robust(pairs: Pairs) -> jax.Array:
    z, noise = pairs.margin, pairs.label_smoothing
    return (-(1 - noise) * log_sigmoid(z) + noise * log_sigmoid(-z)) / (1 - 2 * noise)


def exo_pair(pairs: Pairs) -> jax.Array:
    z, noise = pairs.margin, pairs.label_smoothing
    return sigmoid(z) * (log_sigmoid(z) - math.log1p(-noise)) + sigmoid(-z) * (log_sigmoid(-z) - math.log(noise))


def nca_pair(pairs: Pairs) -> jax.Array:
    chosen, rejected = _rewards(pairs)
    return -log_sigmoid(chosen) - (log_sigmoid(-chosen) + log_sigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs) -> jax.Array:
    chosen, rejected = _rewards(pairs)
    return -log_sigmoid(chosen) - log_sigmoid(-rejected)


def sppo_hard(pairs: Pairs) -> jax.Array:
    target = 0.5 / pairs.beta
    return (pairs.chosen.log_ratio - target) ** 2 + (pairs.rejected.log_ratio + target) ** 2


def aot(pairs: Pairs) -> jax.Array:
    policy = pairs.chosen.log_prob - pairs.rejected.log_prob
    reference = pairs.chosen.reference_log_prob - pairs.rejected.reference_log_prob
    return _logistic(pairs.beta * (policy - pairs.same_rank(reference, as_in=policy)), pairs.label_smoothing)


def aot_unpaired(pairs: Pairs) -> jax.Array:
    chosen, rejected = _rewards(pairs)
    return _logistic(chosen - pairs.same_rank(rejected, as_in=chosen), pairs.label_smoothing)


def apo_zero(pairs: Pairs) -> jax.Array:
    chosen, rejected = _rewards(pairs)
    return sigmoid(-chosen) + sigmoid(rejected)


def apo_down(pairs: Pairs) -> jax.Array:
    return sigmoid(pairs.beta * pairs.chosen.log_ratio) + sigmoid(-pairs.margin)


def discopop(pairs: Pairs, discopop_tau: float) -> jax.Array:
    z = pairs.margin
    # In log space, since exp(-z) overflows just where its factor is 0.
    return -sigmoid(-z / discopop_tau) * log_sigmoid(z) + jnp.exp(log_sigmoid(z / discopop_tau) - z)


def sigmoid_norm(pairs: Pairs) -> jax.Array:
    return -log_sigmoid(pairs.beta * _gap_per_token(pairs))


def udpo(pairs: Pairs) -> jax.Array:
    z, odds = pairs.margin, pairs.label_smoothing / (1 - pairs.label_smoothing)
    if not odds:
        return -log_sigmoid(z)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * jnp.logaddexp(log_sigmoid(z), math.log(odds) + log_sigmoid(-z))


def nothing(pairs: Pairs) -> jax.Array:
    return jnp.zeros_like(pairs.weights)


def simpo(pairs: Pairs, simpo_gamma: float) -> jax.Array:
    return -log_sigmoid(pairs.beta * _gap_per_token(pairs) - simpo_gamma)


def odds_ratio(pairs: Pairs) -> jax.Array:
    return -pairs.beta * log_sigmoid(_log_odds(pairs.chosen) - _log_odds(pairs.rejected))


_Unsmoothed = functools.partial(PairLoss, smoothed=False)

PAIR_LOSSES = {
    "sigmoid": PairLoss(dpo),
    "hinge": _Unsmoothed(hinge),
    "ipo": _Unsmoothed(ipo, options=("ipo_per_token",)),
    "kto_pair": _Unsmoothed(kto_pair, coupled=True),
    "kto": _Unsmoothed(kto_pair, coupled=True),
    "robust": PairLoss(robust),
    "exo_pair": PairLoss(exo_pair),
    "nca_pair": _Unsmoothed(nca_pair),
    "bco_pair": _Unsmoothed(bco_pair),
    "sppo_hard": _Unsmoothed(sppo_hard),
    "aot": PairLoss(aot, coupled=True),
    "aot_unpaired": PairLoss(aot_unpaired, coupled=True),
    "apo_zero": _Unsmoothed(apo_zero),
    "apo_down": _Unsmoothed(apo_down),
    "discopop": _Unsmoothed(discopop, options=("discopop_tau",)),
    "sigmoid_norm": _Unsmoothed(sigmoid_norm),
    "udpo": PairLoss(udpo),
    "sft": _Unsmoothed(nothing, reference_free=True, adds_sft=True),
    "simpo": _Unsmoothed(simpo, reference_free=True, options=("simpo_gamma",)),
    "orpo": _Unsmoothed(odds_ratio, reference_free=True, adds_sft=True),
}
"""The built-in preference losses, by the name that `DPO.loss_type` takes."""
