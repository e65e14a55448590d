import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.decoding import load, logits_of, shapes_of
from tests.on_devices import on_devices
from tests.tiny import name_base, tiny_llama
from trainer.core import trees
from trainer.data import Text
from trainer.errors import ConfigError, ModelError
from trainer.models import Decoder, FromPretrained, RewardModel, generate

IDS = [[5, 9, 200, 7]]


@pytest.fixture
def source(tmp_path):
    tiny_llama(tmp_path / "source")
    return tmp_path / "source"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | changes
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def first_params(model):
    shapes = jax.eval_shape(model.extend_params, shapes_of(model), jax.random.key(0))
    return trees.flatten(model.initial_weights().transform({"params": shapes})["params"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks model.layers.1.mlp.up_proj.weight"),
        ({"model.layers.0.mlp.up_proj.bias": np.zeros(64, np.float32)}, "no place for model.layers.0.mlp.up_proj.bias"),
        ({"model.norm.weight": np.zeros(3, np.float32)}, r"model.norm.weight has shape \(3,\)"),
        ({"model.norm.weight": np.zeros(32, np.int8)}, "Quantized"),
        ({"lm_head.weight": np.zeros((320, 32), np.float32)}, "values differ"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(changes, message, source):
    edit_tensors(source, changes)
    with pytest.raises(ModelError, match=message):
        first_params(Decoder(pretrained=str(source)))


def test_a_truncated_file_is_named(source):
    os.truncate(source / "model.safetensors", 5000)
    with pytest.raises(ModelError, match=r"model\.safetensors can't be read"):
        first_params(Decoder(pretrained=str(source)))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_a_setting_we_dont_implement_is_refused_by_name(changes, name, source):
    edit_json(source / "config.json", **changes)
    with pytest.raises(ModelError, match=name):
        shapes_of(Decoder(pretrained=str(source)))


def test_learned_positions_are_a_limit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_positions": 16}))
    with pytest.raises(ModelError, match="only 16 positions"):
        generate(Decoder(pretrained=str(tmp_path)), {}, [[1] * 10], max_new_tokens=8)
    with pytest.raises(ConfigError, match="max_length=17 is more than the 16 positions"):
        Decoder(pretrained=str(tmp_path)).check_pipeline(Text(path="unread.txt", batch_size=1, max_length=17))


def test_a_vocabulary_too_small_for_the_tokenizer_is_refused():
    Decoder().check_pipeline(Text(path="unread.txt", batch_size=1))
    with pytest.raises(ConfigError, match="vocab_size is 256"):
        Decoder(vocab_size=256).check_pipeline(Text(path="unread.txt", batch_size=1))


def test_a_token_that_was_added_to_the_tokenizer_alone_is_refused_once_the_data_holds_it(source):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([f"<extra {number}>" for number in range(999)] + ["<memo>"])
    tokenizer.save_pretrained(source)
    model = Decoder(pretrained=str(source))
    model.check_pipeline(Text(source=[{"text": "plain"}], tokenizer=str(source), batch_size=1))
    with pytest.raises(ConfigError, match="holds the token '<memo>'"):
        model.check_pipeline(Text(source=[{"text": "a <memo>"}], tokenizer=str(source), batch_size=1))


def test_a_new_head_is_announced_and_left_to_the_initializer(source, capsys):
    model = RewardModel(pretrained=str(source))
    shapes = {"params": shapes_of(model)}
    assert set(trees.flatten(shapes)) - model.initial_weights().overwrites(shapes) == {"params.score.weight"}
    first_params(model)
    assert "random values for score.weight" in capsys.readouterr().out


def test_a_sharded_bfloat16_export_loads_again(source, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.export.weights.SHARD_BYTES", 15_000)
    model, folder = Decoder(pretrained=str(source)), tmp_path / "export"
    params = first_params(model)
    model.export(trees.unflatten(params), folder, dtype="bfloat16")
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert {path.name for path in source.iterdir()} - {path.name for path in folder.iterdir()} == {"model.safetensors"}
    for path, leaf in first_params(Decoder(pretrained=str(folder))).items():
        np.testing.assert_array_equal(leaf, np.asarray(params[path]).astype(jnp.bfloat16).astype(np.float32))


def test_lora_starts_as_the_base_and_computes_in_float32_over_bfloat16_weights(source):
    model = Decoder(pretrained=str(source), lora_rank=2, lora_targets=["v_proj"], frozen_dtype="bfloat16")
    params = load(model)
    flat = trees.flatten(params)
    trained = [path for path in flat if not model.is_frozen(path)]
    assert sorted(trained) == [f"model.layers.self_attn.v_proj.lora_{name}" for name in "AB"]
    assert all(leaf.dtype == (np.float32 if "lora" in path else jnp.bfloat16) for path, leaf in flat.items())
    rounded = trees.unflatten({path: np.asarray(flat[path], np.float32) for path in flat if "lora" not in path})
    expected = logits_of(Decoder(pretrained=str(source)), rounded, IDS)
    np.testing.assert_allclose(logits_of(model, params, IDS), expected, atol=1e-6)


def test_an_adapter_is_continued_and_another_checkpoint_resets_it(source, tmp_path):
    model = Decoder(pretrained=str(source), lora_rank=2, lora_targets="v_proj")
    up = "model.layers.self_attn.v_proj.lora_B"
    params = trees.flatten(load(model)) | {up: np.ones((2, 16, 2), np.float32)}
    model.export(trees.unflatten(params), tmp_path / "export")
    adapter = tmp_path / "export" / "adapter"
    name_base(adapter, source)
    continued = first_params(Decoder(pretrained=str(adapter)))
    jax.tree.map(np.testing.assert_array_equal, continued, params)

    reset = FromPretrained(source=str(source), model=model).transform({"params": trees.unflatten(continued)})
    assert not np.any(trees.flatten(reset["params"])[up])
    with pytest.raises(ConfigError, match="lora_rank is decided by the adapter"):
        first_params(Decoder(pretrained=str(adapter), lora_rank=8))
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelError, match="use_dora"):
        first_params(Decoder(pretrained=str(adapter)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"lora_rank": 2, "lora_targets": ["qproj"]}, "Did you mean 'q_proj'"), ({"lora_alpha": 4}, "no effect")],
)
def test_a_lora_mistake_is_named(fields, message, source):
    with pytest.raises(ConfigError, match=message):
        first_params(Decoder(pretrained=str(source), **fields))


def load_on_a_mesh(folder):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("fsdp", "tp"))
    model = Decoder(pretrained=str(folder))
    shapes = {
        path: leaf.update(sharding=NamedSharding(mesh, PartitionSpec(*["fsdp", None, "tp"][-leaf.ndim :])))
        for path, leaf in trees.flatten(shapes_of(model)).items()
    }
    sharded = model.initial_weights().transform({"params": trees.unflatten(shapes)})["params"]
    assert all(leaf.sharding == shapes[path].sharding for path, leaf in trees.flatten(sharded).items())
    jax.tree.map(np.testing.assert_array_equal, sharded, load(model))


def test_each_device_reads_its_own_part(source, tmp_path):
    model = Decoder(pretrained=str(source))
    model.export(trees.unflatten(first_params(model)), tmp_path / "half", dtype="bfloat16")
    on_devices(4, load_on_a_mesh, tmp_path / "half")
