"""The package works away from the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.toy import ROOT, as_flags

pytestmark = pytest.mark.integration


def call(*command, cwd, **environment):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_wheel_built_from_a_git_url_trains_a_shipped_config_on_its_sample(tiny_model, tmp_path):
    for name in ("trainer", "configs", "pyproject.toml", "README.md", "LICENSE"):
        (tmp_path / "clone").mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / "clone" / name)
    shutil.copy(ROOT / ".gitignore", tmp_path / "clone")
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        call("git", *words.split(), cwd=tmp_path / "clone")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{(tmp_path / 'clone').as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "trainer/py.typed" in zipfile.ZipFile(wheel).namelist()
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", wheel, cwd=tmp_path)

    installed = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    probe = "import sys, trainer; print(trainer.__file__, 'jax' in sys.modules)"
    assert call(sys.executable, "-c", probe, **installed).split() == [
        str(tmp_path / "site/trainer/__init__.py"),
        "False",
    ]
    flags = as_flags(
        [
            f"model.pretrained={tiny_model}",
            "num_train_steps=1",
            "train_ds.microbatch_tokens=32",
            "train_ds.max_length=32",
        ]
    )
    assert "The trained model is in" in call(sys.executable, "-m", "trainer.main", "--cfg=dpo", *flags, **installed)
