import functools
import json
import pathlib

import pytest

from tests.toy import ROOT, saved_steps
from trainer import __main__ as commands
from trainer import config, main
from trainer.config.fingerprints import fingerprint
from trainer.core import secrets

KEY = "q7Zp0Lm4Xv9Tb2Nc8Rd1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"api_key": "short"}, {"api_key": "<secret>"}),
        ({"openaiApiKey": "short", "db_password": "x"}, {"openaiApiKey": "<secret>", "db_password": "<secret>"}),
        ({"token": KEY, "key": KEY}, {"token": "<secret>", "key": "<secret>"}),
        ({"X-Api-Key": "a", "Authorization": "Basic YQ=="}, {"X-Api-Key": "<secret>", "Authorization": "<secret>"}),
        ({"auth": {"$tuple": ["me", "pw"]}}, {"auth": {"$tuple": ["<secret>", "<secret>"]}}),
        (["https://me:p@ss@host/v1"], ["https://<secret>@host/v1"]),
        (["postgres://me:pw@host", f"https://{KEY}@host"], ["postgres://<secret>@host", "https://<secret>@host"]),
        (f"https://host/?n=1&sig={KEY}&api_key=a", "https://host/?n=1&sig=<secret>&api_key=<secret>"),
        (f"use sk-proj-{KEY} or hf_{KEY}", "use <secret> or <secret>"),
    ],
)
def test_secrets_are_hidden(given, expected):
    assert secrets.hide(given) == expected == secrets.hide(expected)


def test_ordinary_fields_stay(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "training")
    fields = {
        "pad_token": "<|reserved_special_token_0|>",
        "label_key": "batch.labels_of_layer_12",
        "max_new_tokens": 8,
        "api_key": None,
        "path": ["data/training/a.jsonl", "hf://datasets/owner/name@v1/a.csv", "abfs://container@account/a.csv"],
        "system": "Write *** to ann@example.com. The task-specific-instructions-follow.",
    }
    assert secrets.hide(fields) == fields
    for name in ("dpo", "grpo", "vlm_sft", "classify", "distill"):
        assert "<secret" not in json.dumps(config.to_json(config.load(name)))


def test_a_secret_of_the_environment_is_found_under_any_name_and_read_again(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    given = {"0": KEY, "headers": {"Authorization": f"Bearer {KEY}"}, "url": f"https://host/{KEY}/v1"}
    hidden = secrets.hide(given)
    assert KEY not in json.dumps(hidden) and secrets.reveal(hidden) == given and secrets.hide(hidden) == hidden


def test_an_object_with_a_new_key_has_the_same_hash():
    def judge(key, model):
        return functools.partial(print, api_key=key, url=f"https://me:{key}@host", model=model)

    assert fingerprint(judge("one", "small")) == fingerprint(judge("two", "small")) != fingerprint(judge("one", "big"))


CONFIG = """
import dataclasses, os
import trainer
from trainer import config

@dataclasses.dataclass(frozen=True, kw_only=True)
class Judge(trainer.losses.L2):
    api_key: str
    url: str

def get_config():
    cfg = config.load({toy!r})
    url = f"https://me:{{os.environ['LOGIN']}}@judge.invalid"
    cfg.train_losses = {{"fit": Judge(preds="preds.y", targets="batch.y", api_key=os.environ["JUDGE_KEY"], url=url)}}
    return cfg
"""


def test_a_run_stores_and_shows_no_secret_and_resumes_with_a_new_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("judged.py").write_text(CONFIG.format(toy=str(ROOT / "tests/toy_config.py")))
    flags = ["--cfg=judged.py", "--cfg.stop_after_steps=1"]
    for number in "12":
        monkeypatch.setenv("JUDGE_KEY", f"hush{KEY}{number}")
        monkeypatch.setenv("LOGIN", f"hush{number}")
        assert main.main(flags) == 0
    (run,) = pathlib.Path("runs").iterdir()
    assert saved_steps(run) == [1, 2]
    assert main.main([*flags, "--help"]) == commands.main(["report", str(run)]) == 0
    assert commands.main(["eval", str(run)]) == 2
    output = "".join(capsys.readouterr())
    assert "--cfg.train_losses.fit.url=" in output and "fit.api_key=" not in output and "hush" not in output
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hush" in file.read_bytes()]
