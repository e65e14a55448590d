"""An export holds the update, and is otherwise the source."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from tests.decoding import load
from tests.tiny import CHAT_TEMPLATE, name_base, tiny_llama
from trainer.core import trees
from trainer.data import SFT
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ModelError, TrainingError
from trainer.models import Decoder

UP = "model.layers.mlp.up_proj"


def tensors_in(folder, stem="model"):
    return safetensors.numpy.load_file(folder / f"{stem}.safetensors")


def json_in(folder, stem):
    return json.loads((folder / f"{stem}.json").read_text())


def edit_json(folder, stem, **changes):
    (folder / f"{stem}.json").write_text(json.dumps(json_in(folder, stem) | changes))


@pytest.fixture
def source(tmp_path):
    tiny_llama(folder := tmp_path / "source", dtype="bfloat16", intermediate_size=1024)
    halved = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors_in(folder).items()}
    safetensors.numpy.save_file(halved, folder / "model.safetensors")
    return folder


def nudged(model, path, size):
    flat = trees.flatten(load(model))
    noise = np.random.default_rng(0).normal(0, size, flat[path].shape).astype(np.float32)
    return trees.unflatten(flat | {path: flat[path] + noise})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rank", [None, 4])
def test_an_update_far_below_the_dtypes_resolution_survives_and_is_measured(rank, dtype, source, tmp_path, capsys):
    model = Decoder(pretrained=str(source), lora_rank=rank)
    params = nudged(model, f"{UP}.lora_B" if rank else f"{UP}.weight", 3e-5 if rank else 1e-5)
    for name, each in [("exact", "float32"), ("again", dtype), ("rounded", dtype)]:
        model.export(params, tmp_path / name, dtype=each)
    base, exact, rounded = (
        np.concatenate([tensors[name].astype(float).ravel() for name in sorted(tensors)])
        for tensors in map(tensors_in, (source, tmp_path / "exact", tmp_path / "rounded"))
    )
    kept, by_nearest, served = (
        (x - base) @ (exact - base) / np.square(exact - base).sum()
        for x in (rounded, exact.astype(dtype), exact.astype("bfloat16"))
    )
    assert by_nearest < 0.8 and 0.9 < kept < 1.1
    said = [float(share) for share in re.findall(r"keeps ([\d.]+)% of the update", capsys.readouterr().out)]
    assert said == pytest.approx([100 * served, 100 * kept, 100 * kept], abs=0.06)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("again", "rounded")}) == 1
    assert 0 < model.check_export(params, tmp_path / "rounded") < 2**-8


def test_what_training_did_not_change_has_the_sources_bytes(source, tmp_path):
    (source / "LICENSE").write_text("Do as you like.")
    model = Decoder(pretrained=str(source))
    params = nudged(model, f"{UP}.weight", 1e-3)
    model.export(params, tmp_path / "default")
    model.export(params, tmp_path / "wide", dtype="float32")
    before, after = tensors_in(source), tensors_in(tmp_path / "default")
    changed = {name: str(after[name].dtype) for name in before if before[name].tobytes() != after[name].tobytes()}
    assert changed == {f"model.layers.{n}.mlp.up_proj.weight": "bfloat16" for n in range(2)}
    assert json_in(tmp_path / "wide", "config")["dtype"] == "float32"
    differing = [
        file.name for file in source.iterdir() if file.read_bytes() != (tmp_path / "default" / file.name).read_bytes()
    ]
    assert differing == ["model.safetensors"]


@pytest.mark.parametrize(("named", "stored"), [(None, "bfloat16"), ("float32", "bfloat16"), ("float32", "float32")])
def test_bfloat16_values_are_exported_so_whatever_their_files_say(named, stored, source, tmp_path):
    edit_json(source, "config", dtype=named)
    tensors = {name: tensor.astype(stored) for name, tensor in tensors_in(source).items()}
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    model = Decoder(pretrained=str(source))
    model.export(nudged(model, f"{UP}.weight", 1e-3), tmp_path)
    assert tensors_in(tmp_path)["model.layers.0.mlp.up_proj.weight"].dtype == jnp.bfloat16
    assert json_in(tmp_path, "config")["dtype"] == "bfloat16"


def test_an_export_has_the_licence_and_templates_but_no_path_token_or_missing_code(source, tmp_path):
    code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_json(source, "config", _name_or_path=str(source), auto_map=code)
    edit_json(
        source,
        "tokenizer_config",
        name_or_path=str(source),
        token="hf_secret",
        auto_map={"AutoTokenizer": ["mine.Slow", None]},
    )
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (source / "LICENCE.md").write_text("Do as you like.")
    model = Decoder(pretrained=str(source), lora_rank=1, lora_targets="q_proj")
    model.export(load(model), folder := tmp_path / "export")
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not [text for text in (str(tmp_path), "hf_secret", "mine.") if text.encode() in written]
    assert (folder / "LICENCE.md").exists() and Tokenizer.load(folder).hf.chat_template["tool_use"] == "tools"
    with pytest.raises(ModelError, match="Set its base_model_name_or_path"):
        load(Decoder(pretrained=str(folder / "adapter")))


@pytest.mark.parametrize(("end", "added"), [("<done>", ["<done>"]), ("<|endoftext|>", [])])
def test_every_file_names_a_new_end_of_turn_and_the_template_writes_what_it_did(end, added, source, tmp_path):
    (source / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    template = "\n{{ eos_token }}" + CHAT_TEMPLATE.replace("<|im_end|>", end)
    chat = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "blue"}]
    fields = {"tokenizer": str(source), "add_tokens": added, "chat_template": template}
    pipeline = SFT(source=[{"messages": chat}], batch_size=1, **fields)
    pipeline.export(epath.Path(folder := tmp_path / "export"))
    model = Decoder(pretrained=str(source), add_tokens=added)
    model.export(load(model), folder)
    trained, served = pipeline.loaded_tokenizer.hf, Tokenizer.load(folder).hf
    number = trained.convert_tokens_to_ids(end)
    assert served.eos_token_id == json_in(folder, "config")["eos_token_id"] == number
    assert json_in(folder, "tokenizer_config")["eos_token"] == json_in(folder, "special_tokens_map")["eos_token"] == end
    assert json_in(folder, "generation_config")["eos_token_id"] == [2, number]
    assert [token["special"] for token in json_in(folder, "tokenizer")["added_tokens"] if token["id"] == number] == [
        True
    ]
    assert served.decode([*served.encode(" blue"), number, 2], skip_special_tokens=True) == " blue"
    assert served.apply_chat_template(chat)["input_ids"] == trained.apply_chat_template(chat)["input_ids"]


def test_an_export_does_without_the_base_weights_and_says_what_it_cant_measure(source, tmp_path, capsys):
    model = Decoder(pretrained=str(source))
    params = nudged(model, f"{UP}.weight", 1e-5)
    model.export(params, tmp_path / "with", dtype="bfloat16")
    (source / "model.safetensors").unlink()
    model.keep_for_export(tmp_path / "kept")
    Decoder(pretrained=str(tmp_path / "kept")).export(params, tmp_path / "without", dtype="bfloat16")
    assert "is not measured" in capsys.readouterr().out
    assert all(file.read_bytes() == (tmp_path / "without" / file.name).read_bytes() for file in tmp_path.glob("with/*"))


def test_a_wrong_weight_or_an_overflow_is_named(source, tmp_path):
    model = Decoder(pretrained=str(source))
    model.export(load(model), tmp_path / "export", dtype="bfloat16")
    with pytest.raises(TrainingError, match=r"layers\.0\.mlp\.up_proj\.weight does not read back"):
        model.check_export(nudged(model, f"{UP}.weight", 0.01), tmp_path / "export")
    with pytest.raises(TrainingError, match=r"in float16: model\.norm\.weight is not finite"):
        model.export(nudged(model, "model.norm.weight", 1e6), tmp_path / "large", dtype="float16")


@pytest.mark.parametrize(
    ("theirs", "trained", "expected"),
    [
        ({"eos_token_id": 0, "top_k": 5, "_from_model_config": True}, [2], {"eos_token_id": [0, 2], "top_k": 5}),
        ({"eos_token_id": [7, 2]}, [2], "the same bytes"),
        (None, [9], {"eos_token_id": [2, 9], "pad_token_id": 0}),
        (None, [2], None),
    ],
)
def test_the_trained_end_tokens_join_the_sources(theirs, trained, expected, source, tmp_path):
    (source / "generation_config.json").unlink()
    if theirs:
        (source / "generation_config.json").write_text(json.dumps(theirs, indent=7))
    (folder := tmp_path / "export").mkdir()
    (file := folder / "generation_config.json").write_text(json.dumps({"eos_token_id": trained}))
    model = Decoder(pretrained=str(source), lora_rank=1, lora_targets="q_proj")
    model.export(load(model), folder)
    if expected == "the same bytes":
        assert file.read_bytes() == (source / file.name).read_bytes()
    else:
        assert (json.loads(file.read_text()) if file.exists() else None) == expected
    name_base(folder / "adapter", source)
    assert all(trained[0] in Decoder(pretrained=str(each)).sampler().end_ids for each in (folder, folder / "adapter"))


def adapter_with(saved, source, folder):
    """An adapter that also replaces these tensors, each by a constant."""
    model = Decoder(pretrained=str(source), lora_rank=2, lora_targets="q_proj")
    model.export(load(model), folder)
    shapes = {name: tensor.shape for name, tensor in tensors_in(source).items()} | {"lm_head.weight": (320, 32)}
    added = {f"base_model.model.{name}": np.full(shapes[name], value, np.float32) for name, value in saved.items()}
    adapter = folder / "adapter"
    safetensors.numpy.save_file(tensors_in(adapter, "adapter_model") | added, adapter / "adapter_model.safetensors")
    return name_base(adapter, source)


@pytest.mark.parametrize("saved", [{"model.embed_tokens.weight": 1}, {"lm_head.weight": 1}, "both"])
def test_an_adapter_that_unties_the_embedding_is_refused(saved, source, tmp_path):
    saved = {"model.embed_tokens.weight": 1, "lm_head.weight": 2} if saved == "both" else saved
    with pytest.raises(ModelError, match=r"unties lm_head\.weight from model\.embed_tokens"):
        load(Decoder(pretrained=adapter_with(saved, source, tmp_path / "first")))


def test_the_modules_that_an_adapter_saved_are_trained_in_float32(source, tmp_path):
    saved = {"model.norm.weight": 1.001, "model.layers.1.input_layernorm.weight": 2}
    model = Decoder(pretrained=adapter_with(saved, source, tmp_path / "first"), frozen_dtype="bfloat16")
    flat = trees.flatten(load(model))
    trained = {path for path in flat if not model.is_frozen(path) and "lora" not in path}
    assert trained == {"model.norm.weight", "model.layers.input_layernorm.weight"}
    assert flat["model.norm.weight"][0] == np.float32(1.001)


def test_a_pinned_base_is_named_as_peft_names_it(source, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("trainer.hf.hub._snapshot", lambda name, weights: asked.append(name) or source)
    model = Decoder(pretrained="org/model@v1", lora_rank=1, lora_targets="q_proj")
    assert model.fingerprints()["initial weights"] == "revision source"
    model.export(params := load(model), tmp_path / "export")
    config = json_in(tmp_path / "export/adapter", "adapter_config")
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", "v1")
    jax.tree.map(np.testing.assert_array_equal, load(Decoder(pretrained=str(tmp_path / "export/adapter"))), params)
    assert set(asked) == {"org/model@v1"}
