"""A small program whose time is worked out by hand."""

import dataclasses
import types

import pytest

from trainer.planning import chips, estimate, program
from trainer.system import devices

GROUPS = "replica_groups=mesh['dp'=1,'fsdp'=8] {'fsdp'}"
TEXT = f"""HloModule step

%gather (part: bf16[1000,1000]) -> bf16[8000,1000] {{
  %part = bf16[1000,1000]{{1,0}} parameter(0)
  ROOT %whole = bf16[8000,1000]{{1,0}} all-gather(%part), {GROUPS}, dimensions={{0}}
}}, execution_thread="sparsecore"

%more (count: s32[]) -> pred[] {{
  %count = s32[] parameter(0)
  %constant.1 = s32[] constant(3)
  ROOT %less = pred[] compare(%count, %constant.1), direction=LT
}}

%unknown (count: s32[]) -> pred[] {{
  %count = s32[] parameter(0)
  ROOT %less = pred[] compare(%count, %count), direction=LT
}}

%layer (weight: bf16[1000,1000]) -> f32[1000,1000] {{
  %weight = bf16[1000,1000]{{1,0}} parameter(0)
  %start = () custom-call-start(), called_computations={{%gather}}
  %early = f32[] fusion(%weight), backend_config={{"estimated_cycles":"1000000"}}
  %update = () custom-call-update(%start, %weight)
  %gradient = f32[8000,1000]{{1,0}} fusion(%weight), backend_config={{"estimated_cycles":"4000000"}}
  %done = bf16[8000,1000]{{1,0}} custom-call-done(%update)
  %splash_mha_fwd.1 = f32[] custom-call(%done), custom_call_target="tpu_custom_call", frontend_attributes={{
"sizes":"{{}}"
}}, metadata={{op_name="step/gradients_of_stack_0/while/body/while/body/pallas_call"}}
  ROOT %sum = f32[1000,1000]{{1,0}} reduce-scatter(%gradient), replica_groups=[1,8]<=[8]
}}

%microbatch (x: s32[]) -> s32[] {{
  %x = s32[] parameter(0)
  ROOT %layers = s32[] while(%x), condition=%more, body=%layer
}}

ENTRY %main (x: s32[]) -> s32[] {{
  %x = s32[] parameter(0)
  %other = f32[] custom-call(%x), custom_call_target="tpu_custom_call"
  ROOT %a = s32[] while(%x), condition=%unknown, body=%microbatch, metadata={{op_name="s/gradients_of_stack_0/while"}}
}}
"""
WORK = {"gradients_of_stack_0": {"gradients_of_stack_0": 2, "splash_mha_fwd": 0.4 * 459e12 * 0.005}}
WORKLOAD = estimate.Workload(WORK, flops=8 * 459e12 * 0.078, padding=0)


def test_traffic_counts_every_trip():
    assert estimate.traffic(program.read(TEXT), WORKLOAD) == {
        ("reduce-scatter", "f32", 8): (6, 6 * 28e6),
        ("all-gather", "bf16", 8): (6, 6 * 14e6),
    }


def test_a_gather_is_hidden_only_by_what_runs_after_it_has_its_operand():
    # Cycles are nanoseconds, and three links bring 2 GB a second.
    chip = dataclasses.replace(chips.named("v5p"), clock_ghz=1, link_bytes=2e9 / 3 / estimate.LINK_SHARE_OF_PEAK)
    eight = (types.SimpleNamespace(device_kind="TPU v5"),) * 8
    with devices.planning_for(devices.Target(devices=eight, memory_bytes=0)):
        timeline = estimate.Timeline(program.read(TEXT), WORKLOAD, chip)
    # In each of 6 layers: 5 ms of operations, a kernel of 5 ms, 3 ms of a gather's 7, and all 14 ms of the sum.
    assert timeline.seconds == pytest.approx({"operations": 0.030, "kernels": 0.030, "waiting": 0.102}, abs=2e-4)
    assert timeline.share_of_peak == pytest.approx(0.078 / 0.162, abs=1e-3) and timeline.uncounted == {"other"}


def test_run_time_loops_count_only_inside_the_layers():
    assert program.run_time_loops_in_layers(program.read(TEXT)) == 0
    swapped = TEXT.replace("=%more, body=%layer", "=%unknown, body=%layer").replace(
        "=%unknown, body=%micro", "=%more, body=%micro"
    )
    assert program.run_time_loops_in_layers(program.read(swapped)) == 1
