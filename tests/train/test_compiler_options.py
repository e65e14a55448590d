import dataclasses

import jax
import pytest

from tests.toy import tiny_dpo
from trainer import config
from trainer.errors import ConfigError, TrainingError
from trainer.system import devices
from trainer.train.computing import compiler_options

REPEATABLE = ("xla_gpu_exclude_nondeterministic_ops", True)


def target_with(**options):
    return devices.planning_for(dataclasses.replace(devices.current(), **options))


def test_an_option_that_xla_lacks_or_that_the_user_has_set_is_left_out(monkeypatch, capsys):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_cpu_enable_fast_math=false")
    options = (("xla_cpu_enable_fast_math", True), ("xla_gone", 1), ("xla_cpu_enable_fast_min_max", False))
    with target_with(compiler_options=options, deterministic_options=(REPEATABLE,)):
        assert compiler_options(deterministic=False) == dict(options[2:])
        assert compiler_options(deterministic=True) == dict([options[2], REPEATABLE])
    assert capsys.readouterr().out.count("does not take the option xla_gone") == 1


def test_passes_that_the_user_disables_join_ours(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_disable_hlo_passes=theirs --other")
    with target_with(compiler_options=(("xla_disable_hlo_passes", "ours"),)):
        assert compiler_options(deterministic=False) == {"xla_disable_hlo_passes": "ours,theirs"}


def test_determinism_is_never_left_out_silently():
    with target_with(deterministic_options=(("xla_gone", True),)), pytest.raises(ConfigError, match="xla_gone"):
        compiler_options(deterministic=True)


def build(tiny_model, folder, *fields):
    fields = [*tiny_dpo(tiny_model, folder), "num_train_steps=2", *fields]
    return config.build(config.override(config.load("dpo"), fields))


def test_a_run_trains_scores_and_evaluates_with_options(tiny_model, tmp_path):
    with target_with(compiler_options=(), deterministic_options=(REPEATABLE,)):
        run = build(tiny_model, tmp_path, "deterministic=True")
        assert run.train()[0].step == 2
        assert compiler_options(deterministic=run.trainstep.deterministic) == dict([REPEATABLE])


def test_every_float32_product_is_exact(tiny_model, tmp_path):
    plan = build(tiny_model, tmp_path, "precision=float32")._plan
    lines = jax.jit(plan.step).lower(plan.state_shapes, plan.batch_shapes).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 20 and all("HIGHEST" in line for line in products)


def test_a_tpu_out_of_memory_gets_our_message(tiny_model, tmp_path, monkeypatch):
    def exhausted(self):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer: There are 1.2M free.")

    monkeypatch.setattr("trainer.train.plan.Plan.init_state", exhausted)
    with pytest.raises(TrainingError, match=r"out of memory\. Lower train_ds\.microbatch_tokens"):
        build(tiny_model, tmp_path).train()


@pytest.mark.parametrize("offload", [False, True])
def test_only_a_step_that_offloads_gets_the_options_for_that(offload, tiny_model, tmp_path, capsys):
    with target_with(offloading_options=((f"xla_offloading_{offload}", True),)):
        build(tiny_model, tmp_path, f"model.offload={offload}", "eval_ds=None").train()
    output = capsys.readouterr().out
    assert ("the option xla_offloading" in output) == ("the layers' inputs wait in the host's" in output) == offload
