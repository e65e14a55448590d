import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoding import pack, random_pairs
from trainer.models.decoder.work import nearest_in_row
from trainer.tokens.mask import CausalMask


@settings(derandomize=True, max_examples=20, deadline=None)
@given(row=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 9), st.integers(0, 9)), max_size=3))
def test_the_blocks_that_are_counted_are_those_of_the_mask(row):
    batch = pack([random_pairs(row, 9)], 93)
    expected = CausalMask.create(batch["segment_ids"], batch["branch_ids"], batch["positions"], 8).nearest[0]
    np.testing.assert_array_equal(nearest_in_row(batch, 0, 8), np.where(np.eye(12), 0, expected))
