import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.losses import concatenated_inputs


def side(name, lengths, left=False):
    rows = [list(range(1, length + 1)) for length in lengths]
    ids = np.array([np.pad(row, (max(lengths) - len(row), 0)[:: 1 if left else -1]) for row in rows])
    return {f"{name}_input_ids": ids, f"{name}_attention_mask": ids > 0, f"{name}_labels": np.where(ids, ids, -100)}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, 40), min_size=4, max_size=4),
    st.none() | st.integers(1, 45),
    st.sampled_from(["keep_end", "keep_start"]),
    st.booleans(),
)
def test_each_row_keeps_what_it_would_alone(lengths, limit, mode, left):
    batch = side("chosen", lengths[:2], left) | side("rejected", lengths[2:], left)
    result = concatenated_inputs(batch, truncation_mode=mode, fixed_max_length=limit)
    ids, mask, labels = (result[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    width = limit or max(lengths)
    assert ids.shape == (4, width)
    np.testing.assert_array_equal(labels, np.where(mask, ids, -100))
    for row, length in enumerate(lengths):
        tokens = list(range(1, length + 1))
        assert ids[row][mask[row]].tolist() == (tokens[-width:] if mode == "keep_end" else tokens[:width])


def test_an_encoder_decoder_repeats_the_prompt_under_jit():
    batch = {
        "prompt_input_ids": np.array([[7, 8, 0]]),
        "prompt_attention_mask": np.array([[1, 1, 0]]),
        "chosen_labels": np.array([[1, 2, 3]]),
        "rejected_labels": np.array([[4]]),
    }
    result = jax.jit(lambda x: concatenated_inputs(x, True, label_pad_token_id=-1, fixed_max_length=2))(batch)
    assert {name: values.tolist() for name, values in result.items()} == {
        "concatenated_input_ids": [[7, 8, 0]] * 2,
        "concatenated_attention_mask": [[1, 1, 0]] * 2,
        "concatenated_labels": [[2, 3], [4, -1]],
    }


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="rejected_input_ids"):
        concatenated_inputs(side("chosen", [1]))
    with pytest.raises(ValueError, match="1 chosen rows and 2 rejected"):
        concatenated_inputs(side("chosen", [1]) | side("rejected", [1, 2]))
    with pytest.raises(ValueError, match="keep_end"):
        concatenated_inputs({}, truncation_mode="keepend")
