import jax
import numpy as np

from trainer import summaries


def test_a_histogram_merged_from_parts_is_numpys_of_the_whole():
    values = np.random.RandomState(0).randn(2, 500).astype(np.float32)
    values[0, :3] = [np.nan, np.inf, 0]
    summary = summaries.Histogram(values="preds")
    first, second = jax.device_get([jax.jit(summary.get_state)(part) for part in values])
    result, finite = summary.compute(first.merge(second), ()), values[np.isfinite(values)]
    np.testing.assert_array_equal(result.counts, np.histogram(finite, result.edges)[0])
    assert result.counts.sum() == 998
    np.testing.assert_allclose(result.total, finite.sum(), rtol=1e-5)


def test_images_keep_the_first_few_scaled_to_bytes():
    summary = summaries.Images(images="batch", count=3, in_range=(-1, 1))
    first, second = (summary.get_state(np.full((2, 1, 1), value, np.float32)) for value in (-1, 5))
    pixels = summary.compute(first.emptied().merge(first).merge(second), ()).pixels
    assert pixels.tolist() == [[[[0] * 3]], [[[0] * 3]], [[[255] * 3]]]


def test_text_joins_rows_of_any_length_and_skips_masked_ones():
    summary = summaries.Text(ids="batch")
    short = summary.get_state(np.array([list(b"ab"), list(b"cd")]), np.array([[1, 0], [0, 0]]))
    merged = jax.device_get(short).merge(jax.device_get(summary.get_state(np.array([list("né".encode())]))))
    assert summary.compute(merged, ()).texts == ["a", "né"]
