import pytest

from tests.test_gpu_check import check_gpu, said


@pytest.mark.slow
def test_every_stage_passes_on_a_cpu_beside_trl(tmp_path):
    process, lines = check_gpu(tmp_path)
    assert process.returncode == 0, said(lines, "FAILED") + process.stderr
    assert [line["stage"] for line in lines if "lead" in line] == ["dpo", "sft", "grpo"]
