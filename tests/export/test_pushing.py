"""`export --push`, through the real huggingface_hub, to a stand-in for the hub."""

import json
import os

import huggingface_hub
import pytest

from tests.stand_in_hub import READ_TOKEN, WRITE_TOKEN
from tests.tiny import tiny_llama
from tests.toy import tiny_dpo, train_config
from trainer import __main__ as commands
from trainer.export import weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confidential")
    base = tiny_llama(folder / "base")
    (folder / "base/README.md").write_text("---\nlicense: mit\n---\n")
    train_config("dpo", folder / "run", *tiny_dpo(base, folder), "num_train_steps=2", "model.lora_rank=2")
    (folder / "run/export/notes.txt").write_text("not for the hub")
    return folder / "run"


@pytest.fixture
def hub(stand_in_hub):
    stand_in_hub.log_in()
    return stand_in_hub


def push(run, *flags, name="me/tuned"):
    return commands.main(["export", str(run), *map(str, flags), f"--push={name}"])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_push_is_the_export_in_a_private_repository_with_nothing_private_in_it(run, hub, capsys):
    assert push(run) == 0 and f"{hub.url}/me/tuned, which is private" in capsys.readouterr().out
    repo, exported = hub.repos["me/tuned"], contents(run / "export")
    del exported["notes.txt"]
    assert repo.private and len(repo.commits) == 2 and repo.files == exported | {".gitattributes": b""}
    for text in (run.parent.name, "pairs.jsonl", "blue and blue", WRITE_TOKEN, os.getcwd()):
        assert not [name for name, each in repo.files.items() if text.encode() in each]
    assert not [name for name in os.listdir(os.environ["TRAINER_CACHE"]) if name.startswith("push-")]
    assert huggingface_hub.ModelCard.load("me/tuned").data.to_dict() == {
        "library_name": "transformers",
        "license": "mit",
        "pipeline_tag": "text-generation",
        "tags": ["generated_from_trainer"],
    }


def test_a_second_push_removes_the_first_ones_shards_and_leaves_other_files(run, hub, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weights, "SHARD_BYTES", 20_000)
        assert push(run, "--public") == 0
    repo = hub.repos["me/tuned"]
    assert not repo.private and "model.safetensors.index.json" in repo.files
    repo.commit(repo.files | {"plot.png": b"mine"})
    assert push(run, tmp_path / "out", "--public", "--dtype=bfloat16") == 0
    assert repo.files == contents(tmp_path / "out") | {".gitattributes": b"", "plot.png": b"mine"}
    assert json.loads(repo.files["config.json"])["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("name", "flags", "token", "message"),
    [
        ("me/tuned", [], "", "needs a token"),
        ("me/tuned", [], "hf_Expired", "won't let your token write"),
        ("me/tuned", [], READ_TOKEN, "won't let your token write"),
        ("me/closed", [], READ_TOKEN, "won't let your token write"),
        ("you/tuned", [], WRITE_TOKEN, "Check the owner's name"),
        ("me/open", [], WRITE_TOKEN, "exists and is public"),
        ("me/closed", ["--public"], WRITE_TOKEN, "exists and is private"),
        ("me/base", [], WRITE_TOKEN, "holds a model that is not one of these exports"),
        ("tuned", [], WRITE_TOKEN, "needs OWNER/NAME"),
        ("me/a--b", [], WRITE_TOKEN, "--push: "),
    ],
)
def test_a_refusal_comes_before_the_work_and_changes_nothing(name, flags, token, message, run, hub, tmp_path, capsys):
    hub.add("me/open", {})
    hub.add("me/closed", {}, private=True)
    hub.add("me/base", {"pytorch_model.bin": "weights"}, private=True)
    before = repr(hub.repos)
    hub.log_in(token)
    assert push(run, tmp_path / "out", *flags, name=name) == 2 and message in capsys.readouterr().err
    assert repr(hub.repos) == before and not (tmp_path / "out").exists()


def test_an_upload_that_fails_leaves_the_earlier_model_whole(run, hub, capsys):
    assert push(run) == 0
    before, hub.takes_uploads = repr(hub.repos), False
    assert push(run, "--dtype=float16") == 1 and "could not push to me/tuned" in capsys.readouterr().err
    assert repr(hub.repos) == before


@pytest.mark.parametrize("flags", [[], ["out", "--public"], ["gs://bucket/out", "--push=me/tuned"]])
def test_flags_that_do_not_go_together(flags, run, hub, capsys):
    assert commands.main(["export", str(run), *flags]) == 2 and "--push" in capsys.readouterr().err
    assert not hub.requests
