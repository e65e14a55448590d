"""The seq2seq config as a user runs it, and the commands and evaluators that sample an encoder-decoder."""

import json

import numpy as np
import pytest

import trainer
from tests.on_devices import train_on_devices
from tests.tiny_t5 import tiny_t5
from tests.toy import column, logged, tiny_dpo, train_config, write_rows
from trainer import __main__ as commands
from trainer.errors import ConfigError

pytestmark = pytest.mark.end_to_end

COLORS = {"sky": "blue", "grass": "green", "blood": "red", "snow": "white"}
ROWS = [{"instruction": f"What color is {thing}?", "output": color} for thing, color in COLORS.items()]
CONFIG = """
from trainer import config

with config.imports():
    import trainer


def exact(completions, references):
    return [answer == reference for answer, reference in zip(completions, references)]


def get_config():
    cfg = config.load({base!r})
    cfg.evals["judge"] = trainer.GenerationEvaluator(metrics={{"exact": exact}}, max_new_tokens=8, at_start=True)
    cfg.evals["own"] = trainer.GenerationEvaluator(metrics={{"exact": exact}}, max_new_tokens=8, path={own!r})
    cfg.evals["eval"].summaries["answers"].prompts = [{question!r}]
    cfg.evals["eval"].summaries["answers"].max_new_tokens = 8
    return cfg
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def encoded_prompts(monkeypatch):
    """Collects the tokens of every prompt that is sampled from."""
    prompts, run_jobs = [], trainer.models.Sampler.run_jobs

    def recording(sampler, params, given, *arguments, **options):
        prompts.extend(sampler.text(prompt, skip_special_tokens=False) for prompt in given)
        return run_jobs(sampler, params, given, *arguments, **options)

    monkeypatch.setattr(trainer.models.Sampler, "run_jobs", recording)
    return prompts


def judged(folder, base, own, question):
    (file := folder / f"judged_{base}.py").write_text(CONFIG.format(base=base, own=own, question=question))
    return file


def test_it_learns_and_everything_that_samples_reads_prompts_as_training_did(source, tmp_path, capsys, encoded_prompts):
    rows, run, question = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run", ROWS[1]["instruction"]
    fields = [f"model.pretrained={source}", f"train_ds.path={rows}", f"eval_ds.path={rows}", "train_ds.batch_size=4"]
    fields += ["num_train_steps=80", "schedules.learning_rate=1e-2"]
    train_config(judged(tmp_path, "seq2seq", rows, question), run, *fields)
    assert column(run, "metrics/exact", "judge") == [0, 1] and column(run, "metrics/exact", "own") == [1]
    texts = [json.loads(line)["texts"] for line in (run / "texts.jsonl").read_text().splitlines()]
    assert [f"{question}\n→ green"] in texts

    capsys.readouterr()
    assert commands.main(["sample", str(run), question, "--max_new_tokens=8"]) == 0
    before, after = capsys.readouterr().out.split("after 80 updates")
    assert "green" in after and "green" not in before

    assert commands.main(["sample", str(run / "export"), question, "--max_new_tokens=8"]) == 0
    assert "green" in capsys.readouterr().out

    asked = write_rows(tmp_path / "asked.jsonl", [{"prompt": row["instruction"]} for row in ROWS])
    assert commands.main(["predict", str(run), asked, "--max_new_tokens=8", "--stop=ee"]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["text"], each["ended"]) for each in answers] == [(x, True) for x in ("blue", "gr", "red", "white")]
    assert set(encoded_prompts) == {row["instruction"] + "</s>" for row in ROWS}


def test_a_dpo_run_is_judged_sampled_and_predicts(source, tmp_path, capsys, encoded_prompts):
    fields, run = tiny_dpo(source, tmp_path), tmp_path / "run"
    pairs = str(tmp_path / "pairs.jsonl")
    built, _ = train_config(judged(tmp_path, "dpo_seq2seq", pairs, "0 is"), run, *fields, "num_train_steps=2")
    assert logged(run, "own")[-1] == logged(run, "judge")[-1] | {"split": "own"}
    capsys.readouterr()
    assert commands.main(["sample", str(run), "0 is", "--max_new_tokens=8"]) == 0
    assert "after 2 updates" in capsys.readouterr().out
    assert built.predict(["0 is"], max_new_tokens=8)[0].keys() == {"text", "ended"}
    assert set(encoded_prompts) == {f"{n} is{' it' * (n % 4)}</s>" for n in range(12)}


@pytest.mark.parametrize("name", ["grpo", "agent", "distill", "kto", "sft", "lm"])
def test_methods_for_decoders_refuse_an_encoder_decoder(name, source, tmp_path):
    with pytest.raises(ConfigError, match=r"^T5 .* seq2seq and dpo_seq2seq\. The other methods need a Decoder"):
        train_config(name, tmp_path, f"model=trainer.models.T5(pretrained={source!r})")


def test_a_decoder_refuses_the_pipeline(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="for an encoder-decoder"):
        train_config("seq2seq", tmp_path, f"model=trainer.models.Decoder(pretrained={tiny_model!r})")


def test_an_evaluator_refuses_prompts_that_are_tokenized_for_a_decoder(source, tmp_path):
    prompts = "trainer.data.Prompts(source=[{'prompt': 'a'}], batch_size=1)"
    with pytest.raises(ConfigError, match="a Prompts pipeline doesn't tokenize prompts as an encoder-decoder"):
        train_config(
            "seq2seq", tmp_path, f"model.pretrained={source}", f"evals.eval=trainer.GenerationEvaluator(ds={prompts})"
        )


@pytest.mark.slow
def test_narrow_rows_a_stream_and_a_mesh_give_the_same_loss_and_gradient(source, tmp_path):
    rows = [{"prompt": "a long text " * 5, "completion": "abcdefg"[:n]} for n in range(8)]
    fields = [f"model.pretrained={source}", f"train_ds.path={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    fields += ["train_ds.max_length=64", "train_ds.microbatch_tokens=64"]
    fields += ["num_train_steps=1", "eval_ds=None", "evals={}"]
    run, _ = train_config("seq2seq", tmp_path / "narrow", *fields)
    assert run.datasets.train.collator(1)(np.arange(8)).arrays.sample["labels"].shape == (1, 8)
    # The examples of a stream are not known in advance, so its two rows are equally wide.
    train_config("seq2seq", tmp_path / "stream", *fields, "train_ds.streaming=True")
    train_on_devices(4, "seq2seq", tmp_path / "mesh", *fields, "sharding.fsdp=2", "sharding.tp=2")
    for name in ("losses/total", "metrics/grad_norm"):
        for other in ("stream", "mesh"):
            np.testing.assert_allclose(column(tmp_path / other, name), column(tmp_path / "narrow", name), rtol=1e-5)
