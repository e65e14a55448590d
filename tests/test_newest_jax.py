"""Linen models train on the newest JAX, which has no Pallas on Triton, and with which Flax can't import NNX."""

import json
import os
import pathlib
import sys

import pytest

from tests.conftest import unavailable
from tests.planning.test_chips import EXPERTS, HEADS, SIZES, flags_for, needs_compiler
from tests.toy import ROOT, as_flags, column, run, write_rows

NEWEST = pathlib.Path(sys.prefix, "newest-jax")

pytestmark = pytest.mark.integration


def launch(*flags, **options):
    if not (NEWEST / "jax").is_dir():
        unavailable(f"{NEWEST} has no JAX; `make integration` installs it, from Python 3.12 on")
    return run(*flags, PYTHONPATH=f"{ROOT}{os.pathsep}{NEWEST}", **options)


def test_a_users_module_learns(tmp_path):
    launch(f"--cfg={ROOT / 'tests/toy_config.py'}", f"--cfg.workdir={tmp_path}", "--cfg.num_train_steps=30")
    losses = column(tmp_path, "losses/total")
    assert losses[-1] < losses[0] / 2


def test_a_decoder_with_experts_learns(tmp_path):
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": f"it is blue {n}"} for n in range(32)])
    fields = ["model.width=32", "model.depth=1", "num_train_steps=10", "schedules.learning_rate=1e-2", "eval_ds=None"]
    fields += [f"train_ds.path={texts}", "train_ds.batch_size=4", "train_ds.max_length=32", f"workdir={tmp_path}/run"]
    fields += ["log_metrics_every=1"]
    assert "loops grouped product" in launch("--cfg=moe_lm", *as_flags(fields))
    losses = column(tmp_path / "run", "losses/total")
    assert losses[-1] < losses[0] / 2


def test_a_decoder_with_experts_compiles_for_a_gpu_by_the_fallbacks(tmp_path):
    needs_compiler("h100")
    (tmp_path / "config.json").write_text(json.dumps({**SIZES, **HEADS, **EXPERTS}))
    flags = [*flags_for("h100", tmp_path), "--devices=1", "--check"]
    output = launch(*flags, isolated=True, HF_HUB_OFFLINE="1", XLA_FLAGS="")
    assert "The triton attention kernel failed" in output and "The triton grouped product kernel failed" in output
    assert "plain attention; ragged grouped product" in output and "are in order" in output
