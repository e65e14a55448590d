import numpy as np
import pytest

from trainer import metrics
from trainer.errors import ConfigError


def test_accuracy_leaves_out_ignored_and_masked_labels():
    logits, labels = np.array([[[1, 0], [0, 1], [1, 0]], [[1, 0]] * 3]), np.array([[0, 0, -100], [0, 0, 0]])
    assert metrics.Accuracy().get_state(logits, labels).compute() == pytest.approx(4 / 5)
    assert metrics.Accuracy().get_state(logits, labels, mask=np.array([1, 0])).compute() == 1 / 2
    with pytest.raises(ConfigError, match="need labels"):
        metrics.Accuracy().get_state(logits, labels[:, :1])


def test_the_norms_of_a_tree():
    tree = {"a": np.array([3.0, 4.0]), "b": {"c": np.array([12.0])}}
    assert metrics.TreeNorm(tree="grads").get_state(tree).compute() == 13
    state = metrics.TreeNorm(tree="grads", per_leaf=True).get_state(tree)
    assert state.merge(state).compute() == {"a": 5, "b.c": 12, "max": 12, "mean": 8.5}
