"""Qwen3.5's checkpoints, as they are laid out on the hub and as transformers saves them."""

import json

import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.families.qwen import QWEN3_5
from tests.parity.decoders import IDS, make, reload, their_logits
from tests.tiny import tiny_tokenizer
from tests.toy import tiny_dpo, train_config
from trainer.core import trees
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.slow
AUTO = "AutoModelForImageTextToText"
IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in safetensors.load_file(file).items()}


@pytest.fixture
def source(tmp_path):
    """In bfloat16 but for a few vectors, with tied embeddings, a vision tower and `mtp`."""
    text = QWEN3_5 | {"vocab_size": 320, "dtype": "bfloat16", "tie_word_embeddings": True}
    make("qwen3_5", tmp_path / "random", text_config=text, tie_word_embeddings=True)
    tensors = tensors_in(tmp_path / "random")
    tensors |= {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.input_layernorm.weight": torch.randn(32)}
    tensors = {name: x.float() + 1e-4 if name.endswith(IN_FLOAT32) else x.bfloat16() for name, x in tensors.items()}
    tiny_tokenizer().save_pretrained(folder := tmp_path / "source")
    safetensors.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((tmp_path / "random" / "config.json").read_text()) | {"text_config": text}
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_lora_run_holds_the_weights_as_they_are_stored_and_exports_all_of_them(source, tmp_path):
    settings = ["model.lora_rank=2", "precision=bfloat16", "num_epochs=1"]
    _, state = train_config("dpo", tmp_path / "run", *tiny_dpo(source, tmp_path), *settings)
    frozen = trees.flatten(state.collections["frozen"])
    wide = {path.rpartition("linear_attn.")[2] for path, x in frozen.items() if x.dtype != "bfloat16"}
    assert {path for path in wide if "lora" not in path} == {"A_log", "dt_bias", "norm.weight"}

    export = tmp_path / "run" / "export"
    before, after = tensors_in(source), tensors_in(export)
    assert after.keys() == before.keys()
    unchanged = {name for name, x in before.items() if x.dtype == after[name].dtype and x.equal(after[name])}
    adapted = {name for name in before if "language_model.layers" in name and before[name].ndim == 2}
    assert unchanged == before.keys() - adapted

    base = getattr(transformers, AUTO).from_pretrained(source, dtype=torch.float32)
    untrained = their_logits(base)
    expected = their_logits(peft.PeftModel.from_pretrained(base, export / "adapter"))
    merged = getattr(transformers, AUTO).from_pretrained(export, dtype=torch.float32)
    np.testing.assert_allclose(their_logits(merged), expected, atol=2e-5)
    assert np.abs(expected - untrained).max() > 1e-3


def test_the_text_model_that_transformers_takes_out_of_a_multimodal_one_loads_and_exports(tmp_path):
    make("qwen3_5", tmp_path / "whole")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    theirs.save_pretrained(tmp_path / "text")
    assert "model.language_model.norm.weight" in tensors_in(tmp_path / "text")
    model = Decoder(pretrained=str(tmp_path / "text"))
    params = load(model)
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(theirs), atol=2e-5)
    model.export(params, tmp_path / "export")
    np.testing.assert_allclose(their_logits(reload(tmp_path / "export")), their_logits(theirs), atol=2e-5)
