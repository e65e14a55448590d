import os
import shlex
import subprocess
import sys

import pytest

from tests.toy import ROOT, as_flags, logged, saved_steps, tiny_dpo, train_config

_UPLOAD = """
import sys
from etils import epath
for file in epath.Path(sys.argv[1]).iterdir():
    epath.Path("gs://bucket/base", file.name).write_bytes(file.read_bytes())
"""


def with_a_bucket(script, folder):
    """The output of a shell script that can reach nothing but the stand-in for a bucket."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(f"{shlex.join(isolated)} true", shell=True, capture_output=True).returncode:
        pytest.skip("this system lets no process have a network of its own")
    command = [*isolated, sys.executable, "-m", "tests.fake_bucket", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.integration
def test_a_run_in_a_bucket_from_a_model_there_resumes_prunes_and_exports_as_on_disk(tiny_model, tmp_path):
    fields = [*tiny_dpo(tiny_model, tmp_path), "num_train_steps=4", "checkpointer.save_interval_steps=1"]
    train_config("dpo", tmp_path / "local", *fields)
    flags = as_flags([*fields, "workdir=gs://bucket/run", "model.pretrained=gs://bucket/base", "stop_after_steps=2"])
    launch = shlex.join([sys.executable, "-m", "trainer.main", "--cfg=dpo", *flags])
    upload = shlex.join([sys.executable, "-c", _UPLOAD, tiny_model])
    # A kill in the middle of a save leaves a step under its final name, without a commit file.
    script = "import gcsfs; gcsfs.GCSFileSystem().pipe({f'bucket/run/checkpoints/{n}/state/d/0': b'0' for n in (3, 9)})"
    half_write = shlex.join([sys.executable, "-c", script])
    output = with_a_bucket(" && ".join([upload, launch, half_write, launch]), tmp_path)
    assert "Resuming at step 2" in output and "damaged" not in output
    remote, local = tmp_path / "bucket/run", tmp_path / "local"
    assert logged(remote, None) == logged(local, None) and saved_steps(remote) == [3, 4]
    for name in ("model.safetensors", "tokenizer.json"):
        assert (remote / "export" / name).read_bytes() == (local / "export" / name).read_bytes()
    assert len(list(remote.glob("tensorboard/train/events*"))) == 2 and not (tmp_path / "gs:").exists()


_WATCH = """
import subprocess, sys
from trainer.runs.directory import RunDirectory
from trainer.runs.following import Watch

def save(step):
    code = f"import gcsfs; gcsfs.GCSFileSystem().pipe('bucket/run/checkpoints/{step}/commit_success.txt', b'done')"
    subprocess.run([sys.executable, "-c", code], check=True)

save(1)
steps = Watch(RunDirectory("gs://bucket/run"), wait=3).steps()
print(next(steps))
save(2)
print(next(steps))
"""


@pytest.mark.integration
def test_a_follower_sees_what_another_process_saves_in_a_bucket(tmp_path):
    assert with_a_bucket(shlex.join([sys.executable, "-c", _WATCH]), tmp_path).split() == ["1", "2"]
