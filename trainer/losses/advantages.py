"""From rewards to advantages, in NumPy on the host.

Shapes: P prompts, G completions of each, and K reward functions. NaN stands for a reward that was not given. It is
left out of every mean and deviation, and a completion with no reward at all gets an advantage of 0.
"""

import numpy as np

_EPSILON = 1e-4


def total(rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sums [P, G] of rewards [P, G, K]."""
    sums = np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(rewards * weights, -1))
    # Float32 values add up exactly in float64, so equal rewards give advantages of exactly 0.
    return sums.astype(np.float32).astype(np.float64)


def mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The mean, with its axes kept. It is NaN where there is no value."""
    return _ratio(np.nansum(values, axis, keepdims=True), _count(values, axis))


def deviation(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The sample standard deviation, with its axes kept. It is NaN where there are fewer than two values."""
    squares = np.nansum((values - mean(values, axis)) ** 2, axis, keepdims=True)
    return np.sqrt(_ratio(squares, _count(values, axis) - 1))


def standardized(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return scaled(values - mean(values, axis), deviation(values, axis))


def scaled(values: np.ndarray, by_deviation: np.ndarray) -> np.ndarray:
    return values / (by_deviation + _EPSILON)


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    """Each of the rewards [P, G] less the mean of the others in its group."""
    count = _count(rewards, 1)
    return (rewards - mean(rewards, 1)) * _ratio(count, count - 1)


def share_without_spread(deviations: np.ndarray) -> float:
    return float(np.mean(deviations <= 1e-8))


def _count(values: np.ndarray, axis: int | None) -> np.ndarray:
    return (~np.isnan(values)).sum(axis, keepdims=True)


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return sums / np.where(counts > 0, counts, np.nan)
