"""`model.quantize`. A quantized model must be the plain model of its dequantized weights, in less memory."""

import re
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import trainer
from tests import rl_runs
from tests.decoding import load, logits_of, pack, random_pairs
from tests.models.test_kinds import ORDER, InKinds
from tests.on_devices import train_on_devices
from tests.tiny import tiny_llama, tiny_tokenizer
from tests.tiny_bert import tiny_bert
from tests.tiny_vlm import tiny_vlm
from tests.toy import ROOT, as_flags, assert_close, assert_same, column, logged, tiny_dpo, train_config
from tests.two_hosts import finish, two_processes
from trainer.cli import export
from trainer.core import trees
from trainer.core.quantized import Quantized, is_lazy, quantized_in, values_of
from trainer.errors import ConfigError
from trainer.hf import layerwise
from trainer.models import Decoder
from trainer.models.layers import Linear, stacked

BATCH = pack([random_pairs([(5, 4, 3), (3, 2, 4)], 256)], 24)
SLOW = pytest.mark.slow
QUIET = ["evals.eval.summaries={}"]


def dequantized(params):
    return jax.tree.map(values_of, jax.device_get(params), is_leaf=is_lazy)


def tensors(folder):
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")


def tiny_mixtral(folder):
    model = Decoder(width=32, depth=2, num_experts=4)
    model.export(load(model), folder)
    return str(folder)


def test_values_worked_by_hand():
    row = np.array([[-4, 2, 1, 0.1, 0, -0.4, 3, 4], [0] * 8], np.float32)
    nf4, int8 = (Quantized.of(row, format) for format in ("nf4", "int8"))
    levels = [-1, 0.44070983, 0.24611230, 0, 0, -0.09105004, 0.72295684, 1]
    assert_close(nf4.values(), 4 * np.array([levels, [0] * 8]))
    assert int8.codes.tolist() == [[-127, 64, 32, 3, 0, -13, 95, 127], [0] * 8]
    assert (nf4.codes.nbytes, nf4.shape, int8.shape) == (8, (2, 8), (2, 8))


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_the_host_quantizes_in_pieces_what_a_device_dequantizes(format):
    weights = np.random.default_rng(0).normal(size=(2, 150, 40)).astype(np.float32)  # Blocks run over the rows' ends.
    whole = Quantized.of(weights, format)
    assert_same(layerwise.read_quantized(whole, lambda index, window: weights[window], ()), whole)
    assert_close(jax.jit(values_of)(whole), whole.values(), rtol=2e-7, atol=0)
    assert 0 < abs(whole.values() - weights).mean() < (0.1 if format == "nf4" else 0.01)


@pytest.mark.parametrize(
    ("case", "format"),
    [("experts", "nf4"), pytest.param("kinds", "nf4", marks=SLOW), pytest.param("kinds", "int8", marks=SLOW)],
)
def test_gradients_and_samples_are_those_of_the_dequantized_model(case, format, tmp_path):
    source = tiny_mixtral(tmp_path) if case == "experts" else tiny_llama(tmp_path, num_hidden_layers=len(ORDER))
    targets = "*,experts" if case == "experts" else None
    model = (Decoder if case == "experts" else InKinds)(
        pretrained=source, lora_rank=2, lora_targets=targets, quantize=format
    )
    frozen, adapters = trees.partition(load(model), model.is_frozen)
    adapters = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.05, adapters)
    plain = {path for path, leaf in trees.flatten(frozen).items() if not is_lazy(leaf)}
    assert all(re.search("norm|embedding|gate$|lora_scale", path) for path in plain)

    def total(adapters, frozen):
        return model.apply({"params": trees.merge(frozen, adapters)}, BATCH).scores.log_prob.sum()

    sampler, results = model.sampler(max_new_tokens=4, end_ids=[]), []
    for weights in (frozen, dequantized(frozen)):
        samples = sampler(trees.merge(weights, adapters), [[5, 6, 7], [8, 9]])
        results.append((jax.jit(jax.value_and_grad(total))(adapters, weights), [each.ids for each in samples]))
    assert_close(results[0][0], results[1][0], atol=1e-4)
    assert results[0][1] == results[1][1]


def test_the_backward_pass_keeps_no_dequantized_weights_even_without_remat():
    class Layer(Linear):
        def __call__(self, x):
            return super().__call__(x), None

    stack, x = stacked(Layer, 3)(64, use_bias=False), np.ones((2, 64), np.float32)
    params = {"weight": Quantized.of(np.ones((3, 64, 64), np.float32), "nf4")}
    kept = jax.eval_shape(lambda x, params: jax.vjp(lambda x: stack.apply({"params": params}, x), x)[1], x, params)
    assert max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) == params["weight"].codes.nbytes


@pytest.mark.parametrize(
    ("checkpoint", "precision"), [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
)
def test_scales_stay_exact_and_leave_the_precision_alone(checkpoint, precision, tmp_path):
    model = Decoder(pretrained=tiny_llama(tmp_path, dtype=checkpoint), lora_rank=2, quantize="nf4")
    stored = {name: tensor.astype(checkpoint) for name, tensor in tensors(tmp_path).items()}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    step = trainer.TrainStep(model=model, optimizer=optax.sgd(1), precision=precision)
    state = jax.eval_shape(lambda: step.init(BATCH, skip_transforms=True))
    held = "bfloat16" if checkpoint == precision else "float32"
    assert {(each.codes.dtype.name, each.dtype.name) for each in quantized_in(state)} == {("uint8", held)}
    assert (
        jax.eval_shape(lambda state: step.forward(state, BATCH, train=True), state).preds.lazy_logits.hidden.dtype
        == precision
    )


class Halve(trainer.checkpoints.InitTransform):
    def transform(self, variables):
        return jax.tree.map(lambda weight: np.asarray(weight) / 2, variables)


def test_mistakes_are_refused(tiny_model, tmp_path):
    def init(changes=None, **fields):
        step = trainer.TrainStep(model=Decoder(**fields), optimizer=optax.sgd(1), **changes or {})
        return step.init(BATCH) if changes else jax.eval_shape(lambda: step.init(BATCH, skip_transforms=True))

    odd = tiny_llama(tmp_path, hidden_size=12, intermediate_size=20, num_attention_heads=2)
    for message, fields in {
        "Did you mean 'nf4'": {"quantize": "fp4"},
        "needs model.lora_rank": {"pretrained": tiny_model, "quantize": "nf4"},
        "needs model.pretrained": {"quantize": "int8"},
        "nothing to quantize": {"pretrained": odd, "lora_rank": 2, "quantize": "nf4"},
    }.items():
        with pytest.raises(ConfigError, match=message):
            init(**fields)
    with pytest.raises(ConfigError, match="integer codes"):
        init({"init_transform": Halve()}, pretrained=tiny_model, lora_rank=2, quantize="nf4")


@pytest.mark.end_to_end
def test_qlora_starts_at_ln_2_resumes_and_exports_the_trained_model(tmp_path, capsys):
    base, workdir = tiny_llama(tmp_path / "base"), tmp_path / "run"
    fields = [*tiny_dpo(base, tmp_path), "num_train_steps=4", "model.lora_targets=q_proj", "eval_ds=None"]
    _, whole = train_config("qlora", None, *fields)
    train_config("qlora", workdir, *fields, "stop_after_steps=2")
    _, state = train_config("qlora", workdir, *fields)
    assert_same(state.all_params, whole.all_params)
    losses = column(workdir, "losses/total")
    assert losses[0] == pytest.approx(np.log(2), abs=1e-6) and losses[-1] != losses[0]

    merged = Decoder(pretrained=str(workdir / "export"))
    score = jax.jit(lambda params: merged.apply({"params": params}, BATCH).scores.log_prob)
    np.testing.assert_allclose(score(load(merged)), score(state.all_params), atol=1e-5)

    shutil.rmtree(base)
    export.run([str(workdir), str(tmp_path / "again")])
    assert_same(tensors(tmp_path / "again"), tensors(workdir / "export"))
    # What quantizing changed is no part of the update, so the base model's absence leaves the figure as it is.
    *_, with_base, without = re.findall(r"keeps .*", capsys.readouterr().out)
    assert with_base == without


@SLOW
def test_a_run_that_adapts_experts_learns_and_its_adapter_can_be_continued(tmp_path):
    base = tiny_mixtral(tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    fields = [*tiny_dpo(base, tmp_path), "num_train_steps=3", "eval_ds=None"]
    train_config("qlora", tmp_path / "run", *fields, "model.lora_targets=experts")
    before = load(Decoder(pretrained=base, quantize="nf4"))
    continued = load(model := Decoder(pretrained=str(tmp_path / "run/export/adapter"), quantize="nf4"))
    merged = Decoder(pretrained=str(tmp_path / "run/export"))
    ours = logits_of(model, continued, [[5, 6, 7]])
    assert_close(ours, logits_of(merged, load(merged), [[5, 6, 7]]), atol=1e-5)
    assert abs(ours - logits_of(Decoder(pretrained=base), before, [[5, 6, 7]])).max() > 1e-4


@SLOW
def test_experts_on_two_hosts_resume_on_one_device(tmp_path):
    base = tiny_mixtral(tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    fields = [*tiny_dpo(base, tmp_path), "num_train_steps=2", "eval_ds=None"]
    with two_processes("--cfg=qlora", *as_flags([*fields, f"workdir={tmp_path / 'run'}", "sharding.fsdp=4"])) as both:
        assert "of the update" in finish(both)[0][0]
    for name in ("run", "one"):
        train_config("qlora", tmp_path / name, *fields, "num_train_steps=3")
    assert_close(column(tmp_path / "run", "losses/total"), column(tmp_path / "one", "losses/total"))


@SLOW
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_a_run_on_a_mesh_is_the_run_on_one_device(format, tmp_path):
    base = tiny_llama(tmp_path / "base", hidden_size=128, intermediate_size=256)
    fields = [*tiny_dpo(base, tmp_path), f"model.quantize={format}", "num_train_steps=3", "eval_ds=None"]
    train_config("qlora", tmp_path / "one", *fields)
    train_on_devices(4, "qlora", tmp_path / "mesh", *fields, "sharding.fsdp=2", "sharding.tp=2")
    assert_close(column(tmp_path / "mesh", "losses/total"), column(tmp_path / "one", "losses/total"))
    assert tensors(tmp_path / "mesh/export").keys() == tensors(base).keys()


@SLOW
def test_grpo_samples_from_the_quantized_model_and_refers_to_it(tmp_path):
    model = Decoder(pretrained=rl_runs.tiny_policy(tmp_path / "base"), lora_rank=2, quantize="nf4")
    rl_runs.make_run(model, tmp_path / "run", trainer.losses.GRPO(beta=0.1), num_train_steps=3).train()
    (name,) = (name for name in logged(tmp_path / "run")[0] if name.endswith("/kl"))
    first, *_, last = column(tmp_path / "run", name)
    assert abs(first) < 1e-9 < last


@SLOW
def test_a_frozen_model_needs_no_adapter(tiny_model):
    teacher = Decoder(pretrained=tiny_model, quantize="int8")
    step = trainer.TrainStep(model=Decoder(pretrained=tiny_model), optimizer=optax.sgd(1), frozen_models={"t": teacher})
    state = step.init(BATCH)
    assert len(quantized_in(state.frozen_models)) == 7
    context = jax.jit(lambda state: step.forward(state, BATCH, train=False))(state)
    assert 0 < abs(context.frozen_preds["t"].scores.log_prob - context.preds.scores.log_prob).max() < 0.05


@SLOW
@pytest.mark.parametrize("name", ["classify", "reward", "vlm_sft", "wrapped"])
def test_other_models_train_quantized(name, tmp_path):
    source = {"classify": tiny_bert, "vlm_sft": tiny_vlm}.get(name, tiny_llama)(tmp_path / "base")
    config, at = (ROOT / "tests/wrapping_config.py", "model.lm") if name == "wrapped" else (name, "model")
    fields = [f"{at}.pretrained={source}", f"{at}.lora_rank=2", f"{at}.quantize=nf4", "eval_ds=None"]
    sizes = ["num_train_steps=2", "train_ds.batch_size=2", "train_ds.microbatch_tokens=32"]
    _, state = train_config(config, tmp_path / "run", *fields, *sizes)
    assert quantized_in(state) and np.isfinite(column(tmp_path / "run", "losses/total")).all()
