"""SciPy's Mann-Whitney U, divided by the number of pairs, is the area under the ROC curve."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from tests.metrics.test_task_metrics import merged
from trainer.errors import ConfigError
from trainer.metrics import RocAuc


def mean_area(scores, flags):
    pairs = [
        (score[has], score[~has]) for score, has in zip(scores.T, flags.T, strict=True) if 0 < has.sum() < len(has)
    ]
    return np.mean([scipy.stats.mannwhitneyu(yes, no).statistic / (len(yes) * len(no)) for yes, no in pairs])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("classes", [2, 5])
def test_classes_with_ties_masks_and_an_absent_one_in_uneven_pieces(seed, classes):
    random = np.random.default_rng(seed)
    logits = random.integers(-2, 3, (60, classes)).astype(np.float32)
    labels, mask = random.choice([-100, *range(min(classes, 4))], 60), random.random(60) < 0.8
    logits[~mask] = np.nan
    pieces = [(logits[part], labels[part], mask[part]) for part in np.split(np.arange(60), [7, 30])]
    real = mask & (labels >= 0)
    probabilities = scipy.special.softmax(logits[real].astype(float), -1).round(12)  # Equal ones must tie.
    assert merged(RocAuc(), pieces) == pytest.approx(mean_area(probabilities, labels[real, None] == range(classes)))


@pytest.mark.parametrize("seed", range(5))
def test_several_labels_in_packed_rows(seed):
    random = np.random.default_rng(seed)
    logits, flags = random.normal(size=(4, 9, 5)).round(1), random.random((4, 9, 5)) < [0, 0.2, 0.5, 0.8, 1]
    mask = random.random((4, 9)) < 0.8
    state = jax.jit(RocAuc().get_state)(logits, flags.astype(np.float32), mask)
    assert state.emptied().merge(state).compute() == pytest.approx(mean_area(logits[mask], flags[mask]))


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_one_score_for_yes_or_no(shape):
    scores = np.array([0.1, 0.4, 0.4, 0.8]).reshape(shape)
    assert RocAuc().get_state(scores, np.array([0, 0, 1, 1])).compute() == 3.5 / 4


def test_scores_that_round_to_certainty_keep_their_order():
    margins, labels = np.array([800.0, 900, 1000, 1100]), np.array([0, 1, 0, 1])
    for others in (1, 2):
        logits = np.column_stack([np.zeros(4), margins, *[np.full(4, -np.inf)] * (others - 1)])
        assert RocAuc().get_state(logits, labels).compute() == 3 / 4


def test_it_is_nan_where_it_has_no_meaning():
    assert np.isnan(RocAuc().get_state(np.eye(2), np.array([1, 1])).compute())
    assert np.isnan(RocAuc().get_state(np.eye(2), np.array([0, 1]), np.zeros(2)).compute())
    assert np.isnan(RocAuc().get_state(np.array([[0, 1], [np.nan, 0]]), np.array([0, 1])).compute())
    with pytest.raises(ConfigError, match="need labels"):
        RocAuc().get_state(np.eye(3), np.zeros(2))
