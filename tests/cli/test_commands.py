"""eval, export and sample, on a run whose data is where it was or gone."""

import contextlib
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy

from tests.toy import as_flags, assert_close, logged, tiny_dpo
from trainer import __main__ as commands
from trainer import main
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError
from trainer.sampling.sampler import Sampler
from trainer.system.console import printable, quoted

pytestmark = pytest.mark.end_to_end


@pytest.fixture(scope="module", params=["full", "lora"])
def run(request, tiny_model, tmp_path_factory):
    """Launched with relative paths, from a directory that the commands are not run in."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("launch")):
        fields = [
            *tiny_dpo(tiny_model, pathlib.Path()),
            "workdir=run",
            "num_train_steps=8",
            "schedules.learning_rate=0.02",
        ]
        fields += ["checkpointer.save_interval_steps=4", "evals.eval.every=4", "evals.eval.at_start=True"]
        fields += ["evals.eval.summaries.answers.prompts=[it is]", "evals.eval.summaries.answers.max_new_tokens=5"]
        extra = ["model.lora_rank=2", "ema_decay=0.5"] if request.param == "lora" else []
        assert main.main(["--cfg=dpo", *as_flags(fields + extra)]) == 0
    return folder / "run"


def command(*arguments):
    return commands.main([str(argument) for argument in arguments])


@pytest.mark.parametrize("step", [0, 4])
def test_eval_gives_what_the_run_logged_at_that_step(run, step, tmp_path):
    (tmp_path / "copy.jsonl").write_bytes((run.parent / "pairs.jsonl").read_bytes())
    assert command("eval", run, tmp_path / "copy.jsonl", f"--step={step}", f"--output={tmp_path / 'out.json'}") == 0
    values = json.loads((tmp_path / "out.json").read_text())["eval"]
    assert_close(values, {name: value for name, value in logged(run, "eval")[step // 4].items() if "/" in name})


def test_export_needs_no_data_and_keeps_to_its_step_and_dtype(run, tmp_path, capsys):
    (tmp_path / "last.old").mkdir()
    data = (run.parent / "pairs.jsonl").rename(tmp_path / "away")
    try:
        assert (
            command("export", run, tmp_path / "last")
            == command("export", run, tmp_path / "4", "--step=4", "--dtype=float16")
            == 0
        )
    finally:
        data.rename(run.parent / "pairs.jsonl")
    assert capsys.readouterr().out.count("every weight is in place") == 2 and (tmp_path / "last.old").exists()
    for file in filter(pathlib.Path.is_file, (run / "export").rglob("*")):
        assert file.read_bytes() == (tmp_path / "last" / file.relative_to(run / "export")).read_bytes()
    last, early = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("last", "4"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert early[name].dtype == np.float16 and np.abs(early[name] - last[name]).max() > 1e-3


def test_sample_shows_the_answers_that_the_summary_logged(run, capsys):
    assert command("sample", run, "it is", "--max_new_tokens=5") == 0
    texts = [json.loads(line)["texts"][0] for line in (run / "texts.jsonl").read_text().splitlines()]
    before, _, after = (text.removeprefix("it is\n→ ") for text in texts)
    assert before != after
    assert (
        printable(f"{quoted('before training', before)}\n{quoted('after 8 updates', after)}") in capsys.readouterr().out
    )


def test_sample_continues_a_prompt_as_it_is_after_training_on_plain_strings(run, tiny_model, monkeypatch):
    seen = []

    def stop_at_the_prompts(sampler, params, prompts, **options):
        seen.extend(map(Tokenizer.load(tiny_model).decode, prompts))
        raise ConfigError("That is enough.")

    monkeypatch.setattr(Sampler, "__call__", stop_at_the_prompts)
    command("sample", run, "it is")
    command("sample", run, "it is", "--cfg.train_ds.use_chat_template=True")
    assert seen == ["it is", "<|im_start|>user\nit is<|im_end|>\n<|im_start|>assistant\n"]


def test_mistakes_exit_with_2(run, tmp_path, capsys):
    for arguments, message in [
        (("export", run, run), "is in use"),
        (("export", run, tmp_path, "--step=5"), "only [4, 8]"),
        (("eval", tmp_path), "not a run's directory"),
        (("sample", run, "a", "--top_p=0"), "top_p"),
        (("evl",), "Did you mean 'eval'"),
    ]:
        assert command(*arguments) == 2 and message in capsys.readouterr().err


def test_eval_refuses_to_hold_out_rows_of_changed_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (book := tmp_path / "book.txt").write_text(" ".join(map(str, range(300))))
    fields = ["workdir=run", "train_ds.path=book.txt", "model.depth=1", "model.width=8", "num_train_steps=1"]
    assert main.main(["--cfg=lm", *as_flags(fields)]) == 0
    (tmp_path / "moved").mkdir()
    book = book.rename(tmp_path / "moved/story.txt")
    monkeypatch.chdir(book.parent)
    assert command("eval", "../run", "--cfg.train_ds.path=story.txt") == 0
    book.write_text(book.read_text() * 2)
    assert command("eval", "../run", "--cfg.train_ds.path=story.txt") == 2 and "has changed" in capsys.readouterr().err
