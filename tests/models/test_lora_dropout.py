"""LoRA's dropout: on the adapters' inputs, in training only, and with a mask of its own wherever a layer runs."""

import json
import unittest.mock

import jax
import numpy as np
import optax
import pytest

import trainer
from tests.decoding import load
from tests.on_devices import on_devices
from tests.on_mesh import gradients, update
from tests.tiny import name_base
from tests.tiny_bert import tiny_bert
from tests.tiny_vlm import mixed_rows, tiny_vlm
from tests.toy import assert_same, column, train_config, write_pairs
from trainer import data
from trainer.core.microbatches import each_microbatch
from trainer.errors import ConfigError
from trainer.models import Decoder, VisionLanguageModel
from trainer.models.layers.weights import Dropout, LoraWeight

SEVEN_PROJECTIONS_IN_TWO_LAYERS = 14


def keys_drawn(compute):
    """The distinct keys from which masks are drawn, in both passes, while `compute` runs."""
    seen, drop = set(), Dropout.__call__

    def noting(self, x):
        jax.debug.callback(lambda key: seen.add(np.asarray(key).tobytes()), self.key_data)
        return drop(self, x)

    with unittest.mock.patch.object(Dropout, "__call__", noting):
        jax.block_until_ready(compute())
        jax.effects_barrier()
    return seen


def test_only_the_adapters_input_is_dropped_and_the_rest_is_scaled_up():
    eye, dropout = np.eye(64, dtype=np.float32), Dropout(jax.random.key_data(jax.random.key(0)), rate=0.2)
    y = np.asarray(LoraWeight(10 * eye, eye, eye, np.float32(2), dropout).product(np.ones((500, 64), np.float32)))
    assert set(y.ravel()) == {10, 10 + 2 / 0.8}
    assert (y == 10).mean() == pytest.approx(0.2, abs=0.01)
    assert len(np.unique(y, axis=0)) == len(y)


def count_keys(source, layout):
    model = Decoder(pretrained=source, lora_rank=2, lora_dropout=0.5, remat=True)
    return len(keys_drawn(lambda: gradients(model, layout, "float32", update(rows=4))))


# There are two microbatches on four devices. The step's last pass, for `preds`, repeats the first microbatch without
# replicas, so along `dp` two devices draw other masks in it.
@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("layout", "masks"),
    [({"fsdp": 2, "sp": 2}, 2 * 4), pytest.param({"dp": 2, "fsdp": 2}, 2 * 4 + 2, marks=pytest.mark.slow)],
    ids=str,
)
def test_each_projection_layer_microbatch_and_device_has_one_mask(layout, masks, tiny_model):
    assert on_devices(4, count_keys, tiny_model, layout) == SEVEN_PROJECTIONS_IN_TWO_LAYERS * masks


def test_each_stretch_of_a_row_has_its_own_masks(tiny_model):
    def count(stretch):
        model = Decoder(pretrained=tiny_model, lora_rank=2, lora_dropout=0.5, lora_targets=["up_proj"], stretch=stretch)
        return len(keys_drawn(lambda: gradients(model, {}, "float32", update(rows=4))))

    assert count(stretch=8) >= 2 * count(stretch=None) > 0


def gradient_norms(source, layout):
    models = (Decoder(pretrained=source, lora_rank=2, lora_dropout=rate) for rate in (0, 1e-9, 0.5))
    return [float(optax.tree.norm(gradients(model, layout, "float32", update(rows=4))[0])) for model in models]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"fsdp": 2, "tp": 2}, {"dp": 2, "tp": 2}], ids=str)
def test_it_works_where_the_compiler_splits_the_products(layout, tiny_model):
    without, negligible, strong = on_devices(4, gradient_norms, tiny_model, layout)
    assert negligible == pytest.approx(without, rel=1e-5) != strong


@pytest.mark.end_to_end
def test_each_buffer_of_an_image_encoder_has_its_own_masks(tmp_path):
    source = tiny_vlm(tmp_path)
    model = VisionLanguageModel(
        pretrained=source, lora_rank=2, lora_dropout=0.5, lora_targets="fc1", freeze_vision=False
    )
    rows = data.VisionSFT(source=mixed_rows(), batch_size=4, microbatch_tokens=256)
    run = trainer.Trainer(
        model=model, train_ds=rows, train_losses={"lm": trainer.losses.CausalLM()}, optimizer=optax.sgd(1)
    )
    batch = next(iter(run.train_ds))
    buffers = [(each["image_buffers"][..., 0] > 0).sum(1).max() for each in each_microbatch(batch)]
    state = run.trainstep.init(batch)
    compute = jax.jit(lambda *inputs: run.trainstep.compute_gradients(*inputs).grads)
    keys = keys_drawn(lambda: compute(state, batch))
    assert max(buffers) > 1
    assert len(keys) == model.config.vision_config.num_hidden_layers * sum(buffers)


@pytest.mark.end_to_end
def test_a_run_resumes_exactly_evaluates_without_it_and_exports_the_rate(tiny_model, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.jsonl")
    fields = [f"model.pretrained={tiny_model}", f"train_ds.path={pairs}", f"eval_ds.path={pairs}", "num_train_steps=3"]
    fields += ["model.lora_rank=2", "train_ds.batch_size=3", "schedules.learning_rate=0.05", "log_metrics_every=1"]
    fields += ["train_ds.microbatch_tokens=32"]
    train_config("dpo", tmp_path / "without", *fields)
    fields += ["model.lora_dropout=0.5"]
    run, whole = train_config("dpo", tmp_path / "whole", *fields)
    train_config("dpo", tmp_path / "resumed", *fields, "stop_after_steps=2")
    assert_same(train_config("dpo", tmp_path / "resumed", *fields)[1].params, whole.params)

    # A new adapter adds nothing, whatever its input, so the first loss is the same.
    first, *_, last = np.subtract(*(column(tmp_path / name, "losses/dpo") for name in ("whole", "without")))
    assert first == pytest.approx(0, abs=1e-6) != last
    microbatch = update(rows=2).stacks[0].at_index(0)
    for train, expected in [(True, SEVEN_PROJECTIONS_IN_TWO_LAYERS), (False, 0)]:
        assert len(keys_drawn(lambda: run.trainstep.forward(whole, microbatch, train=train).preds)) == expected  # noqa: B023
    assert json.loads((tmp_path / "whole/export/adapter/adapter_config.json").read_text())["lora_dropout"] == 0.5


@pytest.mark.slow
def test_an_encoder_has_it_beside_its_own_dropout(tmp_path):
    fields = [f"model.pretrained={tiny_bert(tmp_path / 'bert')}", "model.lora_rank=2", "model.lora_dropout=0.1"]
    fields += ["model.lora_targets=query", "num_train_steps=2", "train_ds.batch_size=1", "eval_ds=None"]
    assert len(keys_drawn(lambda: train_config("classify", tmp_path / "run", *fields)[1])) == 2 * 2  # Layers and steps.


def test_a_continued_adapter_keeps_its_rate_unless_answers_are_compared(tiny_model, tmp_path):
    first = Decoder(pretrained=tiny_model, lora_rank=2, lora_targets="q_proj", lora_dropout=0.05)
    first.export(params := load(first), tmp_path)
    adapter = name_base(tmp_path / "adapter", tiny_model)

    def rate(task, **fields):
        model = Decoder(pretrained=adapter, **fields).for_pipeline(task(tokenizer=adapter, batch_size=2))
        leaves = model.training_params(params, jax.random.key(0))["model"]["layers"]["self_attn"]["q_proj"]
        return leaves["lora_dropout"].rate if "lora_dropout" in leaves else 0

    assert [rate(task) for task in (data.SFT, data.Preference, data.Unpaired, data.Prompts)] == [0.05, 0, 0, 0]
    assert (rate(data.SFT, lora_dropout=0), rate(data.Preference, lora_dropout=0.2)) == (0, 0.2)


def test_a_rate_that_cannot_apply_is_refused(tiny_model):
    for rate in (-0.1, 1, float("nan")):
        with pytest.raises(ConfigError, match="at least 0 and below 1"):
            Decoder(pretrained=tiny_model, lora_rank=2, lora_dropout=rate)
    with pytest.raises(ConfigError, match=r"lora_dropout has no effect without model\.lora_rank"):
        load(Decoder(pretrained=tiny_model, lora_dropout=0.1))
