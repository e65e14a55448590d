"""A decoder's gradients on meshes of four virtual devices, and what moves between them."""

import re

import pytest

from tests.on_devices import on_devices
from tests.on_mesh import WIDTH, compare

pytestmark = pytest.mark.end_to_end
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {
    "model_type": "qwen3",
    "head_dim": 8,
    "use_sliding_window": True,
    "sliding_window": 3,
    "max_window_layers": 1,
}


def on_mesh(changes, fields, layout, precision="float32"):
    return on_devices(4, compare, changes, fields, layout, precision)


def test_dp_sums_gradients_once_and_fsdp_keeps_no_whole_weights():
    result = on_mesh({"num_hidden_layers": 5}, {}, {"dp": 2, "fsdp": 2})
    assert result["error"] < 1e-5
    sums = [each for each in result["collectives"] if each["kind"] == "all-reduce" and each["whole_bytes"] > 2000]
    assert sums and {each["loops"] for each in sums} == {0}
    assert {each["kind"] for each in result["collectives"] if each["loops"] == 2} == {"all-gather", "reduce-scatter"}
    assert "f32[5,64,16]" in result["text"] and "f32[5,64,32]" not in result["text"]  # The MLP's, over all layers.


def test_sp_splits_the_queries_for_a_kernel_with_windows_adapters_and_new_tokens():
    result = on_mesh(WINDOWS, {"lora_rank": 2, "attention": "triton", "add_tokens": ["<a>"]}, {"fsdp": 2, "sp": 2})
    assert result["error"] < 1e-5
    # Only keys and values, with their two heads of 8, are ever a whole row long.
    assert set(re.findall(rf"f32\[2,{WIDTH},([\d,]+)\]", result["text"])) == {"2,8"}


@pytest.mark.parametrize("quantize", [None, pytest.param("nf4", marks=pytest.mark.slow)])
def test_adapters_on_experts_under_fsdp_and_tp(quantize):
    fields = {"lora_rank": 2, "lora_targets": "experts", "quantize": quantize}
    assert on_mesh(EXPERTS, fields, {"fsdp": 2, "tp": 2})["error"] < 1e-5


def test_fsdp_exchanges_experts_along_a_first_axis_and_tokens_vectors_in_place_of_their_table():
    result = on_mesh(EXPERTS | {"tie_word_embeddings": False}, {}, {"fsdp": 4})
    assert result["error"] < 1e-5
    assert len(re.findall(r"= f32\[4,4,64,8\]\S* all-gather", result["text"])) > 0
    assert len(re.findall(r"= f32\[\d{3},32\]\S* all-gather", result["text"])) == 1  # Only the head, for scoring.


def test_experts_and_splash_under_tp():
    assert on_mesh(EXPERTS, {"attention": "splash"}, {"tp": 4})["error"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"dp": 2, "sp": 2}, {"fsdp": 2, "tp": 2}, {"dp": 2, "tp": 2}])
def test_bfloat16_agrees_to_its_rounding(layout):
    assert on_mesh({}, {}, layout, "bfloat16")["error"] < 4 * 2**-8
