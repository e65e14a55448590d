"""Distillation: its arithmetic, the student's own samples, and whole runs of its config."""

import dataclasses
import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trainer
from tests.rl_runs import rollouts, tiny_policy
from tests.tiny import tiny_llama, tiny_tokenizer
from tests.toy import as_flags, assert_close, assert_same, column, logged, run, train_config, write_rows
from trainer import config
from trainer.errors import ConfigError, DataError
from trainer.models.frozen import with_those_of_losses
from trainer.system import devices

ROWS = [
    {"messages": [{"role": "user", "content": f"{n} is" + " it" * (n % 4)}, {"role": "assistant", "content": answer}]}
    for n, answer in enumerate(["blue", "black and blue", "it is"] * 3)
]


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")
    student, teacher = tiny_policy(folder / "student"), tiny_llama(folder / "teacher", seed=1, hidden_size=48)
    path = write_rows(folder / "rows.jsonl", ROWS)
    data = [f"train_ds.path={path}", f"eval_ds.path={path}", "train_ds.batch_size=3", "train_ds.microbatch_tokens=32"]
    sampling = ["train_ds.sampled_share=0.5", "train_ds.max_new_tokens=6"]
    fields = ["num_train_steps=6", "schedules.learning_rate=3e-3", "precision=float32", "evals.eval.at_start=True"]
    return [f"model.pretrained={student}", f"train_losses.distill.teacher={teacher}", *data, *sampling, *fields]


def kl(a, b):
    return sum(x * math.log(x / y) for x, y in zip(a, b, strict=True))


def test_the_divergences_by_hand():
    q, p, m = (0.25, 0.75), (0.5, 0.5), (0.3, 0.7)
    for beta, expected in ((0, kl(p, q)), (1, kl(q, p)), (0.2, 0.2 * kl(p, m) + 0.8 * kl(q, m))):
        loss = trainer.losses.Distillation(teacher="any", beta=beta, temperature=2)
        assert loss.divergence(2 * np.log(q) + 1, 2 * np.log(p)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("caps", [(None, None), (2.0, 3.0)])
def test_chunks_give_the_value_and_gradient_of_whole_logits(caps):
    random, loss = np.random.default_rng(0), trainer.losses.Distillation(teacher="any", beta=0.3)
    student, teacher = (
        trainer.models.LazyLogits(random.normal(size=(2, 7, width)), random.normal(size=(11, width)), cap)
        for width, cap in zip((4, 6), caps, strict=True)
    )
    labels = np.array([[-100, -100, 1, 2, 3, 4, -100], [-100, 5, 6, -100, -100, 7, 8]])
    lookback = np.ones_like(labels)
    lookback[0, 4] = 3  # Two completions start from one prompt.

    def chunked(student, teacher):
        preds = ({"lazy_logits": each} for each in (student, teacher))
        return loss.get_state(*preds, {"labels": labels, "lookback": lookback}).compute()

    def logits(lazy):
        products = lazy.hidden @ lazy.table.T
        return lazy.cap * jnp.tanh(products / lazy.cap) if lazy.cap else products

    def whole(student):
        values = loss.divergence(logits(student), logits(teacher))
        return jnp.take_along_axis(values, np.arange(7) - lookback, 1).mean(where=labels != -100)

    with devices.planning_for(dataclasses.replace(devices.current(), score_chunk=3)):
        value, (gradient, of_teacher) = jax.jit(jax.value_and_grad(chunked, (0, 1)))(student, teacher)
    assert_close((value, gradient), jax.jit(jax.value_and_grad(whole))(student))
    assert not any(leaf.any() for leaf in jax.tree.leaves(of_teacher))


@pytest.mark.end_to_end
def test_the_config_learns_from_data_and_samples(overrides, tmp_path):
    fields = ["train_losses.lm=trainer.losses.CausalLM(weight=0.01)", "log_metrics_every=1"]
    train_config("distill", whole := tmp_path / "whole", *overrides, *fields)
    assert [loss > 0 for loss in column(whole, "losses/lm")] == [True, False] * 3  # It doesn't imitate the samples.
    before, after = column(whole, "losses/total", "eval")
    assert after < before
    assert column(whole, "metrics/completions/sampled_ratio") == [0, 1] * 3
    assert [line["step"] for line in rollouts(whole)] == [2] * 3 + [4] * 3 + [6] * 3
    assert all(line["prompt"].endswith("assistant\n") for line in rollouts(whole))


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(overrides, tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    _, state = train_config("distill", whole, *overrides)
    train_config("distill", stopped, *overrides, "stop_after_steps=3")
    assert_same(train_config("distill", stopped, *overrides)[1].params, state.params)
    assert (logged(stopped, None), rollouts(stopped)) == (logged(whole, None), rollouts(whole))


def test_a_teacher_with_another_vocabulary_is_refused(overrides, tmp_path):
    swapped = tiny_llama(tmp_path / "swapped")
    file = pathlib.Path(swapped) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"'teacher'.* has another vocabulary.* differ in 'a'"):
        check(*overrides, f"train_losses.distill.teacher={swapped}")


def check(*fields):
    config.build(config.override(config.load("distill"), fields)).check()


@pytest.mark.parametrize("sizes", [(5, 8), (8, 5)])
def test_padding_rows_of_either_model_are_left_out(sizes):
    random, loss = np.random.default_rng(0), trainer.losses.Distillation(teacher="any", beta=0)
    student, teacher = (
        trainer.models.LazyLogits(random.normal(size=(1, 2, 3)), random.normal(size=(n, 3))) for n in sizes
    )
    batch = {"labels": np.array([[-100, 1]]), "lookback": np.ones((1, 2), int)}
    q, p = (jax.nn.softmax(each.table[:5] @ each.hidden[0, 0]) for each in (student, teacher))
    value = jax.jit(loss.get_state)({"lazy_logits": student}, {"lazy_logits": teacher}, batch).compute()
    assert value == pytest.approx(float(kl(p, q)), rel=1e-4)


@pytest.mark.end_to_end
def test_a_student_may_have_rows_that_its_teacher_lacks(overrides, tmp_path):
    student = tiny_llama(tmp_path / "student", vocab_size=1024)
    fields = [f"model.pretrained={student}", "train_ds.sampled_share=1", "num_train_steps=2", "eval_ds=None"]
    train_config("distill", tmp_path / "run", *overrides, *fields)
    assert all(0 < loss < math.log(2) for loss in column(tmp_path / "run", "losses/total"))


def test_a_teacher_may_have_the_added_tokens_and_be_a_module_in_a_flag(overrides, tmp_path):
    teacher, tokenizer = tiny_llama(tmp_path, vocab_size=384), tiny_tokenizer()
    tokenizer.add_tokens(["<a>"])
    tokenizer.save_pretrained(teacher)
    check(*overrides, "model.add_tokens=['<a>', '<b>']", f"train_losses.distill.teacher={teacher}")
    module = f"trainer.models.Decoder(pretrained={teacher!r})"
    check(*overrides, "model.add_tokens=['<a>']", f"train_losses.distill.teacher={module}")


def test_a_named_teacher_does_not_take_the_size_of_a_new_student(tiny_model):
    assert trainer.FrozenModel(model=tiny_model).module(trainer.models.Decoder(depth=1)).config.num_hidden_layers == 2


def test_mistakes_are_named():
    for field in ({"beta": 1.5}, {"temperature": 0}, {"teacher": None}, {"teacher_preds": "preds"}):
        with pytest.raises(ConfigError, match=next(iter(field))):
            trainer.losses.Distillation(**{"teacher": "any"} | field)
    for field in ({"sampled_share": 2}, {"max_new_tokens": 0}, {"num_workers": 2}):
        with pytest.raises(ConfigError, match=next(iter(field))):
            trainer.rl.OnPolicy(batch_size=1, **field)
    with pytest.raises(DataError, match="no column 'completion'"):
        _ = trainer.rl.OnPolicy(source=[{"prompt": "a"}], batch_size=1, sampled_share=0.5).dataset
    losses = {name: trainer.losses.Distillation(teacher=name) for name in "ab"}
    with pytest.raises(ConfigError, match="different frozen models under the name 'teacher'"):
        with_those_of_losses({}, losses.values())


@pytest.mark.slow
def test_the_microbatches_and_the_mesh_change_nothing(overrides, tmp_path):
    fields = [*overrides, "model.lora_rank=2", "model.add_tokens=[black]", "train_ds.max_length=24"]
    train_config("distill", tmp_path / "one", *fields, "train_ds.microbatch_tokens=128")
    assert max(len(line["prompt_ids"] + line["completion_ids"]) for line in rollouts(tmp_path / "one")) <= 24
    mesh = ["sharding.dp=2", "sharding.fsdp=2", "sharding.sp=2", "sharding.min_size_to_shard=64"]
    run("--cfg=distill", *as_flags([*fields, *mesh, f"workdir={tmp_path / 'mesh'}"]), JAX_NUM_CPU_DEVICES="8")
    assert rollouts(tmp_path / "one") == rollouts(tmp_path / "mesh")
    for alone, on_mesh in zip(logged(tmp_path / "one", None), logged(tmp_path / "mesh", None), strict=True):
        assert alone.pop("split") == on_mesh.pop("split")
        assert alone == pytest.approx(on_mesh, rel=1e-4)
