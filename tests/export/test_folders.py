"""An export takes the place of an earlier one, and touches no file of the user's."""

import pytest

from trainer.export import folders
from trainer.runs.migrations import replaced_in_unlisted_export
from trainer.system import files


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def publish(folder, written):
    draft = folders.draft_for(folder := files.absolute(folder))
    draft.rmtree(missing_ok=True)
    for name, content in written.items():
        files.write_atomically(draft / name, content)
    folders.publish(draft, folder, unlisted=replaced_in_unlisted_export(written))


def test_only_files_that_an_export_wrote_are_replaced(tmp_path, capsys):
    first = {"README.md": b"1", "config.json": b"1", "model-1.safetensors": b"1", "adapter/a.safetensors": b"1"}
    publish(folder := tmp_path / "export", first)
    theirs = {"README.md": b"edited", "model.gguf": b"converted", "adapter/notes.txt": b"mine", "LICENSE": b"mine"}
    for name, content in theirs.items():
        (folder / name).write_bytes(content)
    for content in (b"2", b"3"):
        ours = dict.fromkeys(["config.json", "model.safetensors", "adapter/a.safetensors"], content)
        publish(folder, ours | {"README.md": content, "LICENSE": content})
        assert {name: each for name, each in contents(folder).items() if name[0] != "."} == ours | theirs
        assert "README.md is yours" in capsys.readouterr().out


@pytest.mark.parametrize("moves", range(3))
def test_a_kill_leaves_no_folder_that_loads_as_a_mixture(moves, tmp_path, monkeypatch):
    names, folder, move, left = (
        ["config.json", "a.safetensors", "z.safetensors"],
        tmp_path / "export",
        files.move,
        moves,
    )

    def move_until_killed(path, target):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt
        move(path, target)

    publish(folder, dict.fromkeys(names, b"old"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "move", move_until_killed)
        publish(folder, dict.fromkeys(names, b"new"))
    assert b"old" not in contents(folder).values() and not (folder / "config.json").exists()
    publish(folder, dict.fromkeys(names, b"newest"))
    assert [(folder / name).read_bytes() for name in names] == [b"newest"] * 3


def test_an_export_of_the_first_release_is_replaced_around_the_users_files(tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name in ("config.json", "model.safetensors", "README.md", "model.gguf"):
        (folder / name).write_bytes(b"old")
    publish(folder, dict.fromkeys(["config.json", "model.safetensors", "README.md"], b"new"))
    assert sorted(name for name, each in contents(folder).items() if each == b"old") == ["README.md", "model.gguf"]
    assert (folder / "config.json").read_bytes() == (folder / "model.safetensors").read_bytes() == b"new"
