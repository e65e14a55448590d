import jax.numpy as jnp
import numpy as np
import pytest

from trainer.export import rounding

GAP_ABOVE_ONE = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.01, 0.25, 0.9])
@pytest.mark.parametrize("dtype", GAP_ABOVE_ONE)
def test_a_value_goes_to_each_neighbor_as_often_as_keeps_its_mean(dtype, share, sign):
    gap, count = GAP_ABOVE_ONE[dtype], 100_000
    values = np.full(count, sign * (1 + share * gap), np.float32)
    rounded = sign * rounding.round_stochastically(values, jnp.dtype(dtype)).astype(np.float64)
    assert set(rounded) == {1, 1 + gap}
    assert abs((rounded > 1).mean() - share) < 4 * np.sqrt(share * (1 - share) / count)


@pytest.mark.parametrize("dtype", [jnp.dtype(name) for name in GAP_ABOVE_ONE])
def test_every_number_of_the_dtype_stays_as_it_is(dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    numbers = numbers[~np.isnan(numbers.astype(np.float32))]
    assert rounding.round_stochastically(numbers.astype(np.float32), dtype).tobytes() == numbers.tobytes()


@pytest.mark.parametrize("dtype", [jnp.dtype(name) for name in GAP_ABOVE_ONE])
def test_values_of_any_size_reach_a_neighbor_and_a_wrong_one_is_noticed(dtype):
    random = np.random.default_rng(0)
    values = (random.normal(size=(3, 100_000)) * 10.0 ** random.uniform(-12, 4, 100_000)).astype(np.float32)
    rounded = rounding.round_stochastically(values, dtype)
    below, above = (np.nextafter(rounded, dtype.type(end)).astype(np.float32) for end in (-np.inf, np.inf))
    assert ((below < values) & (values < above)).all() and rounding.is_rounded_from(rounded, values)
    rounded.view(np.uint16)[-1, -1] += 2
    assert not rounding.is_rounded_from(rounded, values)


def test_survival_of_a_case_worked_by_hand():
    survival = rounding.Survival()
    survival.add(*np.array([[1, 1], [4, 1], [1, 1]], np.float32))  # An update of (3, 0) is lost.
    survival.add(*np.array([[0, 0], [4, 0], [4, 4]], np.float32))  # One of (4, 0) is kept, with an error beside it.
    assert survival.describe("float16") == (
        "In float16 the export keeps 64.0% of the update, and rounding adds noise of 1 times its norm. "
        "Export it with --dtype=float32, and serve it in float32."
    )
