"""Storage that fails is not damage, and damage costs no more than it must."""

import errno
import os
import shutil

import jax
import orbax.checkpoint as ocp
import pytest

from tests.toy import Mlp, assert_same, logged, make_trainer, saved_steps
from trainer import ModelHooks
from trainer.checkpoints import Checkpointer
from trainer.data.model_columns import _SavedScores
from trainer.errors import StorageError, TrainingError
from trainer.system import files

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From orbax's tasks.


def toy(workdir, **changes):
    fields = {"model": Mlp(width=500), "checkpointer": Checkpointer(save_interval_steps=3)}
    return make_trainer(workdir=workdir, **fields | changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    toy(folder / "stopped", stop_after_steps=6).train()
    return folder, jax.device_get(toy(folder / "unbroken").train()[0])


@pytest.fixture
def run(runs, tmp_path):
    """A run with checkpoints of steps 3 and 6."""
    return shutil.copytree(runs[0] / "stopped", tmp_path / "run")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_ends_as_unbroken(run, runs):
    assert_same(toy(run).train()[0], runs[1])
    assert logged(run) == logged(runs[0] / "unbroken")
    assert sorted(os.listdir(run / "checkpoints")) == ["10", "9"]


def fail(monkeypatch, owner, name, errors, when=lambda *_: True):
    """Makes a function raise each of `errors` in turn, and work after that."""
    working = getattr(owner, name)

    def failing(*arguments, **options):
        if errors and when(*arguments):
            raise errors.pop()
        return working(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def os_errors(number, count):
    return [OSError(number, os.strerror(number)) for _ in range(count)]


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoints",
        "checkpoints/6/manifest/metadata",
        "checkpoints/6/state/manifest.ocdbt",
        "checkpoints/6/state/ocdbt.process_0/d",
        "metrics.jsonl",
        "config.json",
    ],
)
def test_a_file_that_cannot_be_opened_stops_the_launch_and_changes_nothing(run, pattern, tmp_path):
    before = snapshot(run)
    kept = (run / pattern).rename(tmp_path / "kept")
    (run / pattern).symlink_to(run / pattern)  # The system answers ELOOP, to tensorstore's C++ as well.
    with pytest.raises(StorageError, match=r"could not read .*symbolic links"):
        toy(run).train()
    (run / pattern).unlink()
    kept.rename(run / pattern)
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "errors",
    [os_errors(errno.ESTALE, 3), [ValueError("UNAVAILABLE: try later")], [FileNotFoundError("for a moment")]],
    ids=["stale", "unavailable", "missing"],
)
def test_a_read_that_fails_for_a_while_is_retried(run, runs, errors, monkeypatch, capsys):
    fail(monkeypatch, ocp.Checkpointer, "restore", errors)
    assert_ends_as_unbroken(run, runs)
    assert not errors and "Resuming at step 6" in capsys.readouterr().out


def test_if_no_checkpoint_loads_nothing_is_changed_and_each_reason_is_given(run):
    (run / "checkpoints/3/manifest/metadata").write_text("{")
    largest = max(run.glob("checkpoints/6/state/ocdbt.process_0/d/*"), key=os.path.getsize)
    os.truncate(largest, 10)
    before = snapshot(run)
    with pytest.raises(
        TrainingError, match=r"(?s)nothing was changed.*6 is damaged: \w+: Error.*3 is damaged"
    ) as error:
        toy(run).train()
    assert snapshot(run) == before and "bound method" not in str(error.value)
    assert toy(run, stop_after_steps=1).train(fresh=True)[0].step == 1


@pytest.mark.parametrize("step", ["9", "10"])
def test_a_save_that_fails_in_the_background_is_made_up_for(run, runs, step, monkeypatch, capsys):
    errors = os_errors(errno.EIO, 1)
    fail(monkeypatch, os, "rename", errors, lambda _, target: str(target).endswith(f"checkpoints/{step}"))
    assert_same(toy(run).train()[0], runs[1])
    assert f"Saving step {step} failed: Input/output error" in capsys.readouterr().out
    assert saved_steps(run) == ([6, 10] if step == "9" else [9, 10]) and len(os.listdir(run / "checkpoints")) == 2
    assert_same(toy(run).train()[0], runs[1])


def test_saves_that_keep_failing_end_the_run_with_its_checkpoints_intact(run, runs, monkeypatch):
    errors = os_errors(errno.ENOSPC, 100)
    fail(monkeypatch, os, "rename", errors, lambda source, _: "orbax-checkpoint-tmp" in str(source))
    with pytest.raises(StorageError, match=r"could not save .*10: the disk is full"):
        toy(run).train()
    assert saved_steps(run) == [3, 6]
    errors.clear()
    assert_ends_as_unbroken(run, runs)


def test_an_export_that_fails_once_is_written_again(run):
    errors = os_errors(errno.EIO, 1)

    class Exporting(ModelHooks, Mlp):
        def export(self, params, folder, *, dtype=None):
            (folder / "weights").write_text("a part" if errors else "all")
            if errors:
                raise errors.pop()

    toy(run, model=Exporting(width=500)).train(allow_changes=True)
    assert not errors and (run / "export/weights").read_text() == "all"


def test_an_append_that_fails_halfway_is_written_once(tmp_path, monkeypatch):
    files.append(log := files.absolute(tmp_path / "log"), b"one\n")

    def write_a_part(*_):
        monkeypatch.undo()
        with open(log, "ab") as file:
            file.write(b"tw")
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(files, "open", write_a_part, raising=False)
    files.append(log, b"two\n")
    assert log.read_bytes() == b"one\ntwo\n"


def test_reference_scores_that_cannot_be_read_are_not_set_aside(tmp_path):
    (tmp_path / "0.npz").symlink_to(tmp_path / "0.npz")
    with pytest.raises(StorageError, match=r"0\.npz"):
        _SavedScores(files.absolute(tmp_path)).load_into([])
    assert os.listdir(tmp_path) == ["0.npz"]
