import os
import re
import subprocess
import sys

import pytest

from tests.toy import ROOT


def check_gpu(*flags):
    command = [sys.executable, ROOT / "experiments/gpu_check/check_gpu.py", "--tiny", *flags]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.integration
def test_every_stage_runs_on_a_cpu():
    output = check_gpu()
    assert "triton attention, heads of 16: agrees" in output and "triton grouped product: agrees" in output
    assert "A killed run resumed, and ended bit for bit" in output
    assert re.search(r"ours: [\d,]+ tokens a second", output)
