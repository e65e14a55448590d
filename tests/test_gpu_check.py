import importlib
import json
import math
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.toy import ROOT

FOLDER = ROOT / "experiments/gpu_check"


def check_gpu(folder, *flags, python_path=""):
    """Runs the tiny check, and returns its process and the lines of its results."""
    results = folder / "results.jsonl"
    command = [sys.executable, FOLDER / "check_gpu.py", "--tiny", f"--results={results}", *flags]
    environment = os.environ | {"PYTHONPATH": f"{python_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    return process, [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def said(lines, verdict):
    return "\n".join(f"{line['stage']}: {line['text']}" for line in lines if line["verdict"] == verdict)


@pytest.fixture
def script(monkeypatch):
    """Imports one of the check's modules."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.syspath_prepend(FOLDER.parent / "benchmark")
    return importlib.import_module


@pytest.fixture
def stage(script, tmp_path):
    (results := tmp_path / "results.jsonl").write_text('{"check": "earlier", "stage": "dpo", "planned": 1}\n')
    return script("stage").Stage(name="dpo", size="tiny", scratch=str(tmp_path), results=str(results), check_id="now")


@pytest.mark.integration
def test_the_kernels_resuming_and_dpo_pass_on_a_cpu(tmp_path):
    process, lines = check_gpu(tmp_path, "--stages=kernels,resume,dpo")
    assert process.returncode == 0, said(lines, "FAILED") + process.stderr
    for text in ("with sinks", "grouped product", "bit for bit", "--check gives", "the first loss is 0.69315"):
        assert text in said(lines, "passed") and text in process.stdout
    assert "dpo: ours:" in said(lines, "measured")


def test_an_unknown_stage_is_refused(tmp_path):
    process, lines = check_gpu(tmp_path, "--stages=kernels,speed")
    assert "there is no stage 'speed'" in process.stderr and process.returncode and not lines


@pytest.mark.parametrize(("gb", "size", "at_once", "timed"), [(76, "large", 16, 3), (14, "small", 3, 2)])
def test_the_card_decides_the_sizes_and_timings_run_alone(script, monkeypatch, tmp_path, gb, size, at_once, timed):
    module, phases = script("check_gpu"), []
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "--stages=dpo,prime-rl", f"--results={tmp_path / 'results'}"])
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(module.Check, "_find_card", lambda self: {"bytes": gb * 1e9})
    monkeypatch.setattr(module.jobs.Job, "start", lambda self: None)
    monkeypatch.setattr(module.jobs, "run", lambda queue, at_once, **times: phases.append((queue, at_once)))
    module.Check(module.parse_flags(), str(tmp_path)).run()
    (checks, checks_at_once), (timings, timings_at_once) = phases
    assert (checks_at_once, timings_at_once, len(timings)) == (at_once, 1, timed)
    assert {job.stage.size for job in checks + timings} == {size}
    assert {job.environment["XLA_PYTHON_CLIENT_PREALLOCATE"] for job in checks} == {"false"}


def job_of(script, stage, title, body):
    program = f"import subprocess, sys, time\nfrom stage import serve\ndef work(stage):\n    {body}\nserve(work)"
    environment = os.environ | {"PYTHONPATH": str(FOLDER)}
    return script("jobs").Job(stage, title, [sys.executable, "-c", program, "work"], environment)


def test_a_job_that_crashes_or_hangs_does_not_stop_the_next(script, stage):
    hang = "stage.record('measured', 'began', child=subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    bodies = {"crash": "raise ValueError('broken')", "hang": hang, "last": "stage.expect(True, 'it ran')"}
    queue = [job_of(script, stage, title, body) for title, body in bodies.items()]

    def let_the_time_run_out():
        if stage.earlier("child"):
            queue[1].deadline = 0

    times = {"seconds_each": 600, "last_start": math.inf, "deadline": math.inf}
    script("jobs").run(queue, at_once=1, **times, meanwhile=let_the_time_run_out)
    crashed, began, stopped, ran, _ = stage.findings()
    assert (crashed["verdict"], crashed["text"]) == ("FAILED", "crash ended with status 1: ValueError: broken")
    assert stopped["verdict"] == "FAILED" and stopped["text"].startswith("hang was stopped")
    assert (ran["verdict"], ran["text"]) == ("passed", "it ran")
    assert not psutil.pid_exists(began["child"]) or psutil.Process(began["child"]).status() == psutil.STATUS_ZOMBIE


def test_a_job_that_gets_no_time_fails(script, stage):
    queue = [job_of(script, stage, "late", "stage.expect(True, 'it ran')")]
    script("jobs").run(queue, at_once=1, seconds_each=600, last_start=time.time(), deadline=math.inf, meanwhile=list)
    assert said(stage.findings(), "FAILED") == "dpo: late was not run, since no time was left"


def test_the_figures_of_an_earlier_check_are_kept_and_not_used(stage):
    assert stage.earlier("planned") is None
    stage.record("passed", "it fits", planned=2)
    assert stage.earlier("planned") == 2
    assert len(stage.path("results.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("losses", "verdicts"),
    [
        ([0.69315, 0.3], ["passed", "passed"]),
        ([0.7, 0.3], ["FAILED", "passed"]),
        ([0.69315, 0.68], ["passed", "FAILED"]),
        ([math.nan, math.nan], ["FAILED", "FAILED"]),
    ],
)
def test_dpo_must_start_at_ln_2_and_learn(script, stage, losses, verdicts):
    script("time_ours").check_dpo(stage, losses)
    assert [line["verdict"] for line in stage.findings()] == verdicts


@pytest.mark.parametrize(("peak", "verdict"), [(21e9, "passed"), (23e9, "FAILED"), (17e9, "FAILED")])
def test_the_cards_peak_must_be_near_the_plan(script, stage, peak, verdict):
    script("time_ours").check_memory(stage, 20e9, {"peak_bytes_in_use": peak})
    assert [line["verdict"] for line in stage.findings()] == [verdict]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("kernels", ["heads of 16 with sinks", "heads of 16 with a cap", "grouped product"]),
        ("trees", ["the gradients are off"]),
        ("experts", ["the gradients are off"]),
        ("caps", ["the gradients are off"]),
        ("offloading", ["the gradients are off"]),
        ("sampler", ["the model with experts samples", "the model with caps samples"]),
        ("resume", ["bit for bit"]),
        ("dpo", ["the first loss", "updates the loss is"]),
    ],
)
def test_a_stage_finds_its_fault(tmp_path, name, failures):
    (tmp_path / "sitecustomize.py").write_text(f"from tests import gpu_faults\ngpu_faults.{name}()")
    process, lines = check_gpu(tmp_path, f"--stages={name}", python_path=f"{tmp_path}{os.pathsep}{ROOT}")
    found = said(lines, "FAILED")
    assert process.returncode == 1 and all(text in found for text in failures), found
    assert "ended with status" not in found
