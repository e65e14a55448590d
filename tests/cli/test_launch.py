import json
import re
import shlex
import shutil

import pytest

from tests.toy import ROOT, as_flags, run, tiny_dpo
from trainer import __main__ as commands
from trainer.config.loading import shipped_configs
from trainer.main import main

TOY = f"--cfg={ROOT / 'tests/toy_config.py'}"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.train_ds.batchsize=4", "Did you mean 'batch_size'"),
        ("--cfg.train_ds.batch_size=eight", "train_ds.batch_size: expected int"),
        ("--cfg.train_losses.dpo.loss_type=sigmod", "Did you mean 'sigmoid'"),
        ("--cfg.train_losses.dpo.preds=preds.score", "Did you mean 'scores'"),
        ("--cfg.train_ds.path=pair.jsonl", "pairs.jsonl"),
        ("--cfg.train_ds.path=columns.jsonl", "line 1: there is no column 'chosen'. Did you mean 'choosen'"),
        ("--cfg.eval_ds.path=broken.jsonl", "broken.jsonl, line 2"),
        ("--cfg.model.pretrained=./nowhere", "no model folder"),
        ("--cfg.sharding.fsdp=3", "as in dp=1 fsdp=1"),
        ("--cfg.train_ds.max_length=2 --cfg.train_ds.truncation_mode=keep_start", "max_length=2"),
        ("--cfg.evals.eval.summaries.answers.prompts=[a] --cfg.evals.eval.summaries.answers.top_p=2", "top_p"),
        ("--coordinator=127.0.0.1:1", "--num_processes"),
        ("--chek", "Did you mean '--check'"),
    ],
)
def test_a_mistake_exits_with_2_in_a_few_lines_and_writes_nothing(flag, message, tiny_model, tmp_path, capsys):
    (tmp_path / "columns.jsonl").write_text('{"prompt": "a", "choosen": "b", "rejected": "c"}\n')
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n{"prompt": \n')
    assert main(["--cfg=dpo", *as_flags(tiny_dpo(tiny_model, tmp_path)), *flag.split()]) == 2
    errors = capsys.readouterr().err
    assert message in errors and len(errors.splitlines()) <= 4 and not (tmp_path / "runs").exists()


def test_help_lists_the_flags_and_a_configs_fields(capsys):
    assert main(["--help", "--cfg=dpo"]) == 0
    output = capsys.readouterr().out
    assert "--fresh" in output and "--cfg.train_losses.dpo.beta = 0.1" in output


@pytest.mark.parametrize("name", shipped_configs())
def test_help_starts_with_the_usual_fields_and_what_each_means(name, capsys):
    assert main(["--help", f"--cfg={name}"]) == 0
    usual, rest = capsys.readouterr().out.split("\nusage: ")
    assert usual.startswith("usual fields:\n") and re.search(r"--cfg.num_epochs = .*\n +The run's length", usual)
    assert "--cfg.sharding.tp = " in rest and "--cfg.seed = " not in rest
    entries = re.findall(r"((?:  --cfg\..*\n)+)( {6}\S)?", usual)
    assert len(entries) >= 7 and [fields for fields, meaning in entries if not meaning] == []


def test_help_without_a_config_lists_the_shipped_ones(capsys):
    assert main(["--help"]) == 0
    assert re.search(r"\n  dpo +Direct preference optimization", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--cfg=dpo --cfg.learning_rate=1e-5", "Set --cfg.schedules.learning_rate.peak."),
        ("--cfg=dpo --learning_rate 1e-5", "Set --cfg.schedules.learning_rate.peak."),
        ("--cfg=dpo --cfg.schedules.learning_rate=1 --cfg.lr=1", "Set --cfg.schedules.learning_rate."),
        ("--cfg=sft --cfg.gradient_accumulation_steps=4", "Set --cfg.train_ds.batch_size. That is all the examples"),
        ("--cfg=sft --cfg.num_train_epochs=2", "Set --cfg.num_epochs."),
        ("--cfg=dpo --cfg.beta=0.2", "Set --cfg.train_losses.dpo.beta."),
        ("--cfg=grpo --cfg.beta=0.2", "Set --cfg.train_losses.policy.beta."),
        ("--cfg=grpo --cfg.temperature=0.2", "Set --cfg.train_ds.temperature."),
        ("--cfg=sft --cfg.model.r=8", "Set --cfg.model.lora_rank."),
        ("--cfg=sft --cfg.evals.eval.batch_size=8", "Set --cfg.eval_ds.batch_size."),
        ("--cfg=sft --cfg.packing=true", "Rows are always packed."),
        ("--cfg=sft --cfg.model=Qwen/Qwen3-0.6B", "Set --cfg.model.pretrained."),
        ("--cfg=sft --cfg.train_ds=chats.jsonl", "Set --cfg.train_ds.path."),
        ("--cfg=sft --cfg.sed=1", "Did you mean 'seed'?"),
        ("--cfg=mine.py", "Set --cfg.optimizer[1].weight_decay."),
    ],
)
def test_a_name_from_trl_is_answered_with_our_field(flags, answer, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from trainer import config\n"
        "def get_config():\n    cfg = config.load('sft')\n    cfg.weight_decay = 0.1\n    return cfg\n"
    )
    assert main(flags.split()) == 2
    assert answer in capsys.readouterr().err


def test_check_shows_the_data_keys_and_memory_with_no_weights_and_markup_as_text(tiny_model, tmp_path, capsys):
    shutil.copytree(tiny_model, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = as_flags(tiny_dpo("model", tmp_path))
    (tmp_path / "pairs.jsonl").write_text(
        json.dumps({"prompt": "[red]\x1b[2J is", "chosen": " blue", "rejected": " it"})
    )
    assert main(["--cfg=dpo", "--check", *flags]) == 0
    output = capsys.readouterr().out
    for expected in (
        "rows read: 1",
        "median",
        "│ [red]\\x1b[2J is\n",
        "chosen: ⟦ blue<|im_end|>⟧",
        "batch.input_ids: int32[1, 32]",
        "optimizer",
    ):
        assert expected in output
    assert not (tmp_path / "runs").exists()


def test_the_default_workdir_is_the_same_for_the_same_experiment(tmp_path):
    for flags in (["--cfg.stop_after_steps=2"], ["--cfg.num_train_steps=4", "--cfg.log_metrics_every=2"]):
        assert main([TOY, *flags]) == 0
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert main([TOY, "--cfg.seed=1"]) == 0 and len(list((tmp_path / "runs").iterdir())) == 2


def test_a_changed_field_is_refused_with_the_difference_unless_it_is_meant(capsys):
    flags = [TOY, "--cfg.workdir=run", "--cfg.stop_after_steps=2"]
    assert main(flags) == 0 and main([*flags, "--cfg.optimizer.learning_rate=0.5"]) == 2
    assert "optimizer.learning_rate: 0.05 -> 0.5" in capsys.readouterr().err
    assert main([*flags, "--cfg.optimizer.learning_rate=0.5", "--allow_changes"]) == 0
    assert "Resuming at step 2" in capsys.readouterr().out


@pytest.mark.end_to_end
def test_the_first_run_ends_with_two_answers_the_accuracy_and_a_command_that_works(tiny_model, tmp_path, capsys):
    flags = [*as_flags(tiny_dpo(tiny_model, tmp_path)), "--cfg.workdir=my run"]
    assert main(["--cfg=first_run", *flags, "--cfg.stop_after_steps=2"]) == 0
    assert "Next, try" not in capsys.readouterr().out
    assert main(["--cfg=first_run", *flags]) == 0
    ending = capsys.readouterr().out.partition("eval after 8 updates:")[2]
    before, after = (ending.index(f"eval/summaries/answers {when}") for when in ("before training", "after 8 updates"))
    assert ending.index("rewards/accuracy") < before < after and ending.count("My plant is dying.") == 2
    _, _, _, *command = shlex.split(ending.partition("Next, try: ")[2])
    assert commands.main([*command, "--max_new_tokens=24"]) == 0


@pytest.mark.end_to_end
def test_a_launch_finds_the_step_that_check_has_compiled(tmp_path):
    cache = {"TRAINER_CACHE": str(tmp_path / "cache"), "JAX_COMPILATION_CACHE_DIR": ""}
    run(TOY, "--check", **cache)
    (compiled,) = (tmp_path / "cache/programs").glob("jit_train_step-*-cache")
    run(TOY, f"--cfg.workdir={tmp_path / 'run'}", "--cfg.num_train_steps=2", **cache)
    assert list(compiled.parent.glob("jit_train_step-*-cache")) == [compiled]
