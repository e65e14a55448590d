import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.core.states import Average, Collected, Sums, expand_mask


def test_average_weighs_values_and_skips_masked_nans():
    values = np.array([[1, 3], [np.nan, np.inf], [5, 7]], np.float32)
    value, grad = jax.jit(jax.value_and_grad(lambda x: Average.of(x, np.array([1, 0, 3])).compute()))(values)
    assert value == (4 + 3 * 12) / 8
    np.testing.assert_array_equal(grad, [[1 / 8] * 2, [0, 0], [3 / 8] * 2])


def test_average_of_nothing_is_zero():
    assert Average(np.float32(0), np.float32(0)).compute() == 0


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.lists(st.integers(-50, 50), max_size=4), min_size=1, max_size=4).filter(lambda x: any(x)))
def test_merged_averages_on_the_host_give_the_mean_of_all(pieces):
    state = Average(np.float32(0), np.float32(0))
    for piece in pieces:
        state = state.merge(Average(np.float32(sum(piece)), np.float32(len(piece))))
    assert isinstance(state.total, np.float32)
    assert state.compute() == pytest.approx(np.mean([value for piece in pieces for value in piece]))


def test_emptied_is_ignored_and_coupling_keeps_only_the_count():
    state = Average(np.float32(6), np.float32(4))
    assert state.merge(state.emptied()).compute() == 1.5
    assert state.merge(state.coupling()).compute() == 0.75


def test_sums_merge_by_name():
    assert Sums({"a": 1, "b": 2}).merge(Sums({"b": 10, "a": 20})).sums == {"a": 21, "b": 12}


def test_collected_keeps_the_rows_that_count_in_order():
    first = jax.device_get(Collected.of(np.array([[1, 0], [0, 1]]), x=np.arange(8).reshape(2, 2, 2)))
    second = jax.device_get(Collected.of(np.array([1]), x=np.array([[8, 9]])))
    merged = first.merge(second)
    assert isinstance(merged.mask, np.ndarray)
    assert merged.merge(first.emptied()).rows()["x"].tolist() == [[0, 1], [6, 7], [8, 9]]


def test_a_mask_must_cover_the_leading_axes():
    with pytest.raises(ValueError, match=r"\(3,\).*\(2, 3\)"):
        expand_mask(np.ones(3), (2, 3))
