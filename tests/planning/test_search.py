"""What `--check` advises when a run does not fit."""

import dataclasses
import itertools
import json
import random
import re
import shlex

import optax
import pytest

from tests.models.test_families import cases_of
from tests.planning.test_chips import needs_compiler
from tests.toy import ROOT, run, tiny_dpo
from trainer import config
from trainer.errors import ConfigError
from trainer.main import main
from trainer.planning import changes
from trainer.planning.report import Memory
from trainer.planning.search import Search, Trial
from trainer.system import devices
from trainer.train.plan import Plan

TOY = ROOT / "tests/toy_config.py"
WIDE = """
import numpy as np
from trainer import config

def get_config():
    cfg = config.override(config.load({toy!r}), ["eval_ds=None", "model.width=512", "train_ds.batch_size={rows}"])
    cfg.train_ds.data = {{"x": np.ones(({rows}, 256), np.float32), "y": np.ones(({rows}, 1), np.float32)}}
    return cfg
"""


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs `--check` in this process, and returns the output and the number of compilations."""
    compiled, real = [], Plan.compile
    monkeypatch.setattr(Plan, "compile", lambda plan: compiled.append(plan) or real(plan))

    def launch(*flags):
        compiled.clear()
        assert main(["--check", *flags]) == 0
        return capsys.readouterr().out, len(compiled)

    return launch


def wide_config(folder, rows):
    """Its weights take 0.53 MB, and the activations of one layer take 2 kB for each row."""
    (folder / "wide.py").write_text(WIDE.format(toy=str(TOY), rows=rows))
    return f"--cfg={folder / 'wide.py'}"


def advice(output):
    return shlex.split(output.splitlines()[-1])


def last_total(output):
    return re.findall(r"  total +(\S+)", output)[-1]


def names_on_ladder(name, *overrides):
    cfg = config.override(config.load(name), overrides)
    with devices.planning_for(dataclasses.replace(devices.current(), widens_in_memory=False)):
        return {rung[0].name: rung[0] for rung in changes.ladder(cfg, Plan.fitting(config.build(cfg)))}


def test_it_finds_what_trying_every_subset_in_order_finds():
    class Adding(Search):
        def _try(self, chosen):
            if any(change.name == "refused" for change in chosen):
                raise ConfigError("not with this model")
            return Trial(chosen, None, memory(excess - sum(savings[change] for change in chosen)))

    def memory(excess):
        return Memory(weights=0, optimizer=0, step=devices.current().memory_bytes + excess, exporting=0)

    every = [changes.Change(kind=name, name=name, overrides=(), effect="") for name in [*"abc", "refused", *"def"]]
    possible = [change for change in every if change.name != "refused"]
    for draws in map(random.Random, range(50)):
        savings, excess = {change: draws.randint(0, 9) for change in every}, draws.randint(1, 30)
        subsets = (tuple(itertools.compress(possible, bits[::-1])) for bits in itertools.product((0, 1), repeat=6))
        expected = next((subset for subset in subsets if sum(map(savings.get, subset)) >= excess), None)
        found = Adding(None, memory(excess), None).smallest([(change,) for change in every])
        assert (found and found.changes) == expected


def test_microbatches_come_first_and_the_pasted_flag_gives_the_figure_that_was_promised(check, tmp_path):
    flags = [wide_config(tmp_path, rows=1024), "--device_gb=0.0065"]
    output, _ = check(*flags)
    (flag,) = advice(output)
    assert "but the run does not fit" in output and flag.startswith("--cfg.train_ds.microbatch_size=")
    pasted, compilations = check(*flags, flag)
    assert pasted.endswith("are in order.\n") and compilations == 1 and last_total(pasted) == last_total(output)
    larger, compilations = check(*flags, "--no_search", f"{flag.split('=')[0]}={2 * int(flag.split('=')[1])}")
    assert larger.endswith("does not fit.\n") and compilations == 1


@pytest.mark.integration
def test_on_a_gpu_a_state_that_is_too_large_gets_8_bit_adam_from_one_compilation(tmp_path):
    needs_compiler("l4")
    flags = [wide_config(tmp_path, rows=1), "--check", "--chip=l4", "--device_gb=0.002"]
    output = run(*flags, XLA_FLAGS="", XLA_PYTHON_CLIENT_MEM_FRACTION="0.75")
    assert advice(output) == ["--cfg.optimizer=trainer.optim.adamw_8bit(learning_rate=0.05)"]
    assert output.count("compiled, fits") == 1 and "GB, compiled\n" not in output
    assert "adds a little noise" in output


def test_when_nothing_fits_it_says_so_and_compiles_nothing(check, tmp_path):
    output, compilations = check(wide_config(tmp_path, rows=2), "--device_gb=0.0001")
    assert compilations == 0 and "--cfg." not in output
    assert "No change makes this run fit in 0.0001 GB. With microbatches of 1 example, it needs" in output


def test_a_decoder_has_every_rung_but_those_that_it_has_taken(tiny_model, tmp_path):
    fields = [*tiny_dpo(tiny_model, tmp_path), "train_ds.microbatch_tokens=100", "train_ds.max_length=16"]
    rounded = [f"frozen weights in {name}" for name in ("bfloat16", "int8", "NF4")]
    shorter = [f"sequences of {length} tokens" for length in (8, 4, 2)]
    found = names_on_ladder("dpo", *fields)
    smaller = ["microbatches of 64 tokens", "microbatches of 32 tokens"]
    assert list(found) == [*smaller, "full rematerialization", "float16", "8-bit Adam", "LoRA", *rounded, *shorter]
    assert all(found[name].needs == (found["LoRA"],) for name in rounded)
    taken = [override for name in list(found)[:6] for override in found[name].overrides]
    assert list(names_on_ladder("dpo", *fields, *taken)) == ["frozen weights in float16", *rounded[1:], *shorter]


@pytest.mark.parametrize(("family", "is_advised"), [("llama", True), ("gemma2", False), ("gemma3_text", False)])
def test_float16_is_not_advised_for_a_family_that_overflows_in_it(family, is_advised, tiny_model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cases_of(family)[0].config | {"vocab_size": 384}))
    fields = [*tiny_dpo(tmp_path, tmp_path), f"train_ds.tokenizer={tiny_model}"]
    assert ("float16" in names_on_ladder("dpo", *fields)) == is_advised


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            "optax.adamw(0.1, b2=0.9)",
            "optimizer=trainer.optim.adamw_8bit(learning_rate=0.1, b2=0.9, weight_decay=0.0001)",
        ),
        (
            "trainer.optim.partition({'*.bias': optax.sgd(1), '*': trainer.optim.adamw(1, weight_decay={'head': 1})})",
            "optimizer.groups.*=trainer.optim.adamw_8bit(learning_rate=1, weight_decay={'head': 1})",
        ),
        ("optax.adam(0.1, nesterov=True)", None),
        ("optax.lion(0.1)", None),
    ],
)
def test_8_bit_adam_keeps_the_arguments_or_is_not_offered(given, expected):
    change = names_on_ladder(TOY, f"optimizer={given}").get("8-bit Adam")
    assert (change and change.overrides) == (expected and (expected,))
    if change:
        cfg = config.override(config.load(TOY), [f"optimizer={given}", expected])
        assert isinstance(config.build(cfg, "optimizer"), optax.GradientTransformation)


@pytest.mark.slow
def test_on_several_devices_the_state_is_split(tmp_path):
    flags = [wide_config(tmp_path, rows=4), "--check", "--devices=4", "--device_gb=0.0022", "--cfg.sharding.dp=4"]
    assert advice(run(*flags)) == ["--cfg.sharding.fsdp=4", "--cfg.sharding.dp=1"]
