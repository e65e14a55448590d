import os
import subprocess
import sys

import jax
import pytest

from tests.toy import ROOT, make_trainer
from trainer.errors import ConfigError
from trainer.system import console, runtime
from trainer.system.runtime import safe_xla_flags

OFF = "--xla_cpu_experimental_ynn_fusion_type="

ATTENTION = """
import trainer, jax, jax.numpy as jnp, numpy as np

def total(xp, table, weights, ids):
    real = ids > 0
    x, visible = table[ids], (real[:, None] == real) & np.tri(len(ids), dtype=bool)
    for query, key, value, mlp in weights:
        normed = x / xp.sqrt((x * x).mean(-1, keepdims=True))
        scores = xp.where(visible, (normed @ query) @ (normed @ key).T / 128**0.5, -1e30)
        attention = xp.exp(scores - scores.max(-1, keepdims=True))
        x = x + attention / attention.sum(-1, keepdims=True) @ (normed @ value)
        x = x + (inner := x @ mlp) / (1 + xp.exp(-inner))
    logits = x @ table.T * 0.05
    logits = logits - logits.max(-1, keepdims=True)
    return ((logits - xp.log(xp.exp(logits).sum(-1, keepdims=True)))[np.arange(len(ids)), ids] * real).sum()

random = np.random.RandomState(0)
table, weights = random.randn(2000, 128), list(random.randn(4, 4, 128, 128) / 128**0.5)
ids = random.randint(1, 2000, 512) * (np.arange(512) < 150)
print(total(np, table, weights, ids), jax.jit(total, static_argnums=0)(jnp, table, weights, ids))
"""


def python(code):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize(
    ("version", "flags", "expected"),
    [
        ("0.10.2", "", OFF),
        ("0.10.2", "--xla_dump_to=/tmp/x", f"--xla_dump_to=/tmp/x {OFF}"),
        ("0.10.2", f"{OFF}dot", f"{OFF}dot"),
        ("0.12.1", "--xla_dump_to=/tmp/x", "--xla_dump_to=/tmp/x"),
    ],
)
def test_the_faulty_fusions_are_off_only_where_they_exist_and_the_users_flags_stay(version, flags, expected):
    assert safe_xla_flags(version, flags) == expected


def test_a_forward_pass_of_the_kind_that_was_miscompiled_agrees_with_numpy():
    exact, jitted = map(float, python(ATTENTION).split())
    assert jitted == pytest.approx(exact, rel=1e-4)


def test_importing_trainer_loads_no_heavy_library():
    assert python("import sys, trainer; print({'jax', 'numpy', 'transformers'} & set(sys.modules))") == "set()\n"


def test_buckets_are_read_through_fsspec_even_where_tensorflow_is_installed(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    monkeypatch.delenv("EPATH_USE_TF")
    code = f"""
import sys
sys.path.append({str(tmp_path)!r})
import fsspec, trainer
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
fsspec.register_implementation("s3", MemoryFileSystem, clobber=True)
epath.Path("s3://bucket/file").write_text("stored")
print(epath.Path("s3://bucket/file").read_text())
"""
    assert python(code) == "stored\n"


def test_users_text_stays_text_in_the_terminal(capsys):
    console.say("[red]x[/red] :smile: \x1b[2J")
    assert capsys.readouterr().out == "[red]x[/red] :smile: \\x1b[2J\n"


def test_the_cache_of_compiled_programs_keeps_to_its_limit(tmp_path):
    program = """
from trainer.system import runtime
import jax
runtime._MOST_BYTES_OF_PROGRAMS = 20_000
runtime.enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for n in range(20):
    jax.jit(lambda x: x + n)(1.0)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")}
    subprocess.run([sys.executable, "-c", program], env=environment | {"TRAINER_CACHE": str(tmp_path)}, check=True)
    assert 10_000 < sum(file.stat().st_size for file in tmp_path.glob("programs/*-cache")) <= 20_000


def test_a_faulty_jax_that_started_before_the_import_is_refused_before_the_first_update(monkeypatch, tmp_path):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(runtime, "_cpu_miscompiles", False)  # So that it is put back.
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda _: "0.10.2")
        runtime.avoid_cpu_miscompilation()
    runtime.check_compiler("gpu")
    with pytest.raises(ConfigError, match="import trainer before using JAX"):
        make_trainer(workdir=tmp_path / "run").train()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("listing", "environment", "in_cluster", "share"),
    [
        ("3, 24000", {}, False, "0.9"),
        ("3, 24000\n9000, 24000", {}, False, None),
        ("[N/A], [N/A]", {}, False, None),
        ("9000, 24000", {}, True, "0.9"),
        ("3, 24000", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, False, None),
        ("3, 24000", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, False, "0.5"),
    ],
)
def test_a_run_takes_more_only_of_cards_that_it_has_to_itself(
    listing, environment, in_cluster, share, tmp_path, monkeypatch
):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    tool.chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **environment})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(runtime, "_jax_has_started", lambda: False)
    runtime.claim_gpus(in_cluster=in_cluster)
    assert os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") == share
