"""What earlier releases stored. Never make a fixture again: `fixtures/pin_release.py` adds new ones."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.fixtures.models import copy_release
from tests.toy import ROOT, assert_close, logged, run, start
from trainer import __main__ as commands
from trainer import main

RELEASES = sorted((ROOT / "tests/fixtures").glob("release-*"))
STOPPED_RUNS = [
    pytest.param(release, name, expected, id=f"{release.name}-{name}")
    for release in RELEASES
    for name, expected in json.loads((release / "expected.json").read_text()).items()
]


def resume(flags, capsys):
    assert main.main(flags) == 0, capsys.readouterr().err
    output = capsys.readouterr().out
    assert "Resuming at step 3" in output and "damaged" not in output
    return output


def merged_into_the_original(adapter):
    """Release 0.2.0 exported this after QLoRA."""
    weights = safetensors.numpy.load_file("llama/model.safetensors")
    settings = json.loads(pathlib.Path(adapter, "adapter_config.json").read_text())
    factors = safetensors.numpy.load_file(f"{adapter}/adapter_model.safetensors")
    for name in weights:
        if (a := f"base_model.model.{name.removesuffix('weight')}lora_A.weight") in factors:
            update = factors[a.replace("lora_A", "lora_B")] @ factors[a]
            weights[name] = weights[name] + settings["lora_alpha"] / settings["r"] * update
    return weights


@pytest.mark.end_to_end
@pytest.mark.parametrize(("release", "name", "expected"), STOPPED_RUNS)
def test_a_run_that_a_release_stopped_exports_and_resumes(release, name, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy_release(release, tmp_path / "copy"))
    assert commands.main(["report", name]) == 0, capsys.readouterr().err
    if expected["norms"]:
        assert commands.main(["export", name, "exported", "--dtype=float32"]) == 0, capsys.readouterr().err
        exported = safetensors.numpy.load_file("exported/model.safetensors")
        weights = merged_into_the_original("exported/adapter") if name == "qlora" else exported
        assert_close({key: np.linalg.norm(weight) for key, weight in weights.items()}, expected["norms"])
    flags = expected["flags"]
    if name == "one-transform":  # The upgrade step of the changelog.
        file = pathlib.Path("one_transform.py")
        file.write_text(
            file.read_text().replace("transform = pinned_code.doubled", "transforms = [pinned_code.doubled]")
        )
        flags = [*flags, "--allow_changes"]
    resume(flags, capsys)
    losses = [row["losses/total"] for row in logged(name, None) if "losses/total" in row]
    assert_close(losses, expected["losses"], rtol=1e-4)
    if expected["norms"]:
        assert safetensors.numpy.load_file(f"{name}/export/model.safetensors").keys() == exported.keys()


def test_a_run_that_held_its_frozen_weights_in_float32_knows_them_in_bfloat16(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy_release(RELEASES[0], tmp_path / "copy"))
    expected = json.loads((RELEASES[0] / "expected.json").read_text())["lora-bfloat16"]
    for lost in ("reference", "checkpoints/frozen/state"):
        shutil.rmtree(f"lora-bfloat16/{lost}")
    assert main.main(expected["flags"]) == 0, capsys.readouterr().err
    output = capsys.readouterr().out
    assert "Scoring" in output and "loaded from their source again" in output and "Resuming at step 3" in output


def test_a_run_from_before_the_faster_head_is_found_but_another_factor_is_a_change(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy := copy_release(RELEASES[0], tmp_path / "copy"))
    *flags, workdir = json.loads((copy / "expected.json").read_text())["classifier"]["flags"]
    assert main.main([*flags, workdir, "--cfg.optimizer[2].factor=5"]) == 2
    assert "different experiment" in capsys.readouterr().err
    shutil.copytree("classifier", "runs/classify-0123abcd")
    assert "keeps the defaults that it began with" in resume(flags, capsys)


def test_a_run_of_the_first_format_resumes_with_its_reference_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy := shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    stored = json.loads((copy / "expected.json").read_text())
    assert commands.main(["export", "run", "exported"]) == commands.main(["report", "run"]) == 0
    assert "Scoring" not in resume(stored["flags"], capsys)
    assert_close([row["losses/total"] for row in logged("run", None)], stored["losses"], rtol=1e-4)


def test_a_skipped_test_or_module_fails_in_ci(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_library')")
    (tmp_path / "test_one.py").write_text("import pytest\n@pytest.mark.skip(reason='not today')\ndef test(): pass")
    command = ["-p", "tests.conftest", "--continue-on-collection-errors"]
    assert "2 skipped" in run(*command, module="pytest", cwd=tmp_path, CI="")
    output = start(*command, module="pytest", cwd=tmp_path, CI="1").communicate()[0]
    assert "2 errors" in output and "no_such_library" in output and "not today" in output
