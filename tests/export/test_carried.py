"""A decoder trains the text model of a multimodal checkpoint, and its export carries the other weights through."""

import json
import pathlib
import shutil

import jax
import pytest

import trainer
from tests.tiny_gemma3 import tiny_gemma3
from tests.toy import make_trainer, train_config, write_rows
from trainer.cli import export
from trainer.errors import DataError, ModelError
from trainer.hf.checkpoint import list_tensors
from trainer.tokens.batch import plain_batch

IMAGE_CHAT = [{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "blue"}]


def contents(folder):
    return {name: (each.dtype, each.read(()).tobytes()) for name, each in list_tensors(pathlib.Path(folder)).items()}


def assert_carried(source, exported):
    assert exported.keys() == source.keys()
    others = [name for name in source if "language_model" not in name]
    assert len(others) == 39 and all(exported[name] == source[name] for name in others)


def loaded(model):
    batch = plain_batch(jax.numpy.zeros((1, 4), int))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), batch["input_ids"], method="logits"))
    return model.initial_weights().transform(shapes)["params"]


@pytest.mark.parametrize("new_names", [False, True])
def test_a_sharded_export_in_another_dtype_has_the_sources_names_and_its_other_bytes(
    new_names, tmp_path, monkeypatch, capsys
):
    source, folder = tiny_gemma3(tmp_path / "source", new_names=new_names), tmp_path / "export"
    params = loaded(model := trainer.models.Decoder(pretrained=source))
    assert "in vision_tower, multi_modal_projector are not loaded or trained" in capsys.readouterr().out
    monkeypatch.setattr("trainer.export.weights.SHARD_BYTES", 10_000)
    folder.mkdir()
    model.export(params, folder, dtype="bfloat16")
    assert_carried(contents(source), contents(folder))
    assert 0 < model.check_export(params, folder) < 0.01
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: tensor.file.name for name, tensor in list_tensors(folder).items()}
    assert index["metadata"]["total_size"] == sum(len(data) for _, data in contents(folder).values())

    (tmp_path / "source/model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        model.export(params, folder)


@pytest.mark.end_to_end
def test_a_run_exports_the_other_weights_when_its_base_model_is_gone(tmp_path):
    source = tiny_gemma3(tmp_path / "source")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "it is", "completion": " blue"}])
    fields = [f"model.pretrained={source}", f"train_ds.path={rows}", "train_ds.batch_size=1", "eval_ds=None"]
    train_config("sft", tmp_path / "run", *fields, "num_train_steps=1")
    before, trained = contents(source), contents(tmp_path / "run/export")
    assert_carried(before, trained)
    assert trained != before
    for name in ("config.json", "preprocessor_config.json", "processor_config.json"):
        assert (tmp_path / "run/export" / name).read_bytes() == (tmp_path / "source" / name).read_bytes()

    (tmp_path / "source/model.safetensors").unlink()
    export.run([str(tmp_path / "run"), str(tmp_path / "without_weights")])
    shutil.rmtree(source)
    export.run([str(tmp_path / "run"), str(tmp_path / "without_all")])
    assert contents(tmp_path / "without_weights") == contents(tmp_path / "without_all") == trained


def test_text_data_with_a_placeholder_is_refused_unless_it_is_meant_as_text(tmp_path):
    model = trainer.models.Decoder(pretrained=tiny_gemma3(tmp_path))
    typed = [{"role": "user", "content": "<image_soft_token>"}, IMAGE_CHAT[1]]

    def pipeline(chat, **fields):
        data = trainer.data.SFT(source=[{"messages": chat}], batch_size=1, **fields)
        return make_trainer(model=model, train_ds=data, train_losses={"a": trainer.losses.CausalLM()}).train_ds

    for chat, token in [(IMAGE_CHAT, "<start_of_image>"), (typed, "<image_soft_token>")]:
        with pytest.raises(DataError, match=f"holds '{token}', which stands for an image"):
            model.check_pipeline(pipeline(chat))
    model.check_pipeline(pipeline(typed, special_tokens_as_text=True))
    with pytest.raises(DataError, match="which stands for an image"):
        model.check_microbatch(tokens := pipeline(typed).dataset.examples[0].tokens)
    with pytest.raises(DataError, match="which stands for an image"):
        model.sampler().check([tokens["input_ids"].tolist()])
    with pytest.raises(DataError, match="the tokens of an image, but no pixels"):
        trainer.models.VisionLanguageModel(pretrained=model.pretrained).sampler().check([tokens["input_ids"].tolist()])
