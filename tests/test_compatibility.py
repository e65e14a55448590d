"""Runs that earlier releases stored. Never make a fixture again: add one for each new format."""

import json
import shutil

import pytest

from tests.toy import ROOT, assert_close, logged
from trainer import __main__ as commands
from trainer import main


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_resumes_to_the_losses_of_its_own_release(fixture, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    stored = json.loads((fixture / "expected.json").read_text())
    assert commands.main(["export", "run", "exported"]) == commands.main(["report", "run"]) == 0
    assert main.main(stored["flags"]) == 0
    output = capsys.readouterr().out
    assert "Resuming at step" in output and "Scoring" not in output and "damaged" not in output
    assert_close([row["losses/total"] for row in logged("run", None)], stored["losses"], rtol=1e-4)
