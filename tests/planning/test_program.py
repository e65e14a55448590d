"""A small program whose traffic is worked out by hand."""

from trainer.planning import program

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


def test_traffic_counts_every_trip():
    assert program.traffic(program.read(TEXT), {"gradients_of_stack_0": 2}) == [
        program.Traffic("reduce-scatter", "f32", group=8, arrays=6, moved_bytes=6 * 28e6),
        program.Traffic("all-gather", "bf16", group=8, arrays=6, moved_bytes=6 * 14e6),
    ]


def test_run_time_loops_count_only_inside_the_layers():
    assert program.run_time_loops_in_layers(program.read(TEXT)) == 0
    swapped = TEXT.replace("=%more, body=%layer", "=%unknown, body=%layer").replace(
        "=%unknown, body=%micro", "=%more, body=%micro"
    )
    assert program.run_time_loops_in_layers(program.read(swapped)) == 1
