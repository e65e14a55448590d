"""`make plans` runs these tests."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.plans import tpu_time
from tests.decoding import pack, random_pairs
from tests.planning.test_chips import EXPERTS, compiled_for, flags_for
from tests.planning.test_program import TEXT
from tests.toy import as_flags
from trainer.planning import program
from trainer.tokens.mask import CausalMask

V5P_FLOPS = 459e12


def test_a_gather_is_hidden_only_by_what_runs_after_it_has_its_operand():
    work = {"gradients_of_stack_0": {"gradients_of_stack_0": 2, "splash_mha_fwd": 0.4 * V5P_FLOPS * 0.005}}
    workload = tpu_time.Workload(work, flops=8 * V5P_FLOPS * 0.078, padding=0)
    # Cycles are nanoseconds, and three links bring 2 GB a second.
    rates = tpu_time.Rates(clock_ghz=1, link_bytes=2e9 / 3 / tpu_time.LINK_SHARE_OF_PEAK, wraps_from=4)
    timeline = tpu_time.Timeline(program.read(TEXT), workload, rates, [2, 2, 2], V5P_FLOPS)
    # In each of 6 layers: 5 ms of operations, a kernel of 5 ms, 3 ms of a gather's 7, and all 14 ms of the sum.
    assert timeline.seconds == pytest.approx({"operations": 0.030, "kernels": 0.030, "waiting": 0.102}, abs=2e-4)
    assert timeline.share_of_peak == pytest.approx(0.078 / 0.162, abs=1e-3) and timeline.uncounted == {"other"}


@settings(derandomize=True, max_examples=20, deadline=None)
@given(row=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 9), st.integers(0, 9)), max_size=3))
def test_the_blocks_that_are_counted_are_those_of_the_mask(row):
    batch = pack([random_pairs(row, 9)], 93)
    expected = CausalMask.create(batch, 8).nearest[0]
    np.testing.assert_array_equal(tpu_time.nearest_in_row(batch, 0, 8), np.where(np.eye(12), 0, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "changes", "mesh"),
    [
        ("v5p", {}, ["sharding.fsdp=4"]),
        ("v5e", EXPERTS, ["sharding.tp=2", "sharding.sp=2"]),
        ("v6e", EXPERTS, ["sharding.tp=2", "sharding.sp=2"]),
    ],
)
def test_the_estimate_leaves_nothing_out(chip, changes, mesh, tmp_path):
    fields = [*mesh, "train_ds.tokenizer=None", 'train_ds.chat_template="{% for m in messages %}{{ m }}{% endfor %}"']
    compiled_for(chip, tmp_path, changes, *fields)
    flags = [*flags_for(chip, tmp_path), *as_flags(fields), f"--hlo={tmp_path / 'step.hlo'}"]
    output = subprocess.run([sys.executable, tpu_time.__file__, *flags], stdout=subprocess.PIPE, text=True, check=True)
    assert "nothing is known" not in output.stdout
    assert 0 < float(re.search(r"share of peak: ([\d.]+)% on full rows", output.stdout)[1]) < 100
