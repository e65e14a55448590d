"""Published checkpoints against transformers, in float32. Of the larger ones, only the first layers fit in memory."""

import json

import numpy as np
import pytest
import safetensors

from tests.decoding import logits_of, shapes_of
from tests.parity.decoders import their_logits
from trainer.hf import hub
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

TEXT = "The capital of France is Paris, on the Seine."


def first_layers(name, depth, folder):
    """Copies a checkpoint without its later layers. All else stays as it was published."""
    source, tensors = hub.model_folder(name, weights=True), {}
    for file in source.glob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as stored:
            names = stored.keys()
            kept = [key for key in names if ".layers." not in key or int(key.split(".")[2]) < depth]
            tensors |= {key: stored.get_tensor(key) for key in kept}
    safetensors_torch.save_file(tensors, folder / "model.safetensors")
    config = hub.read_json(source / "config.json") | {"num_hidden_layers": depth}
    config |= {key: config[key][:depth] for key in ("layer_types", "no_rope_layers") if key in config}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("openai-community/gpt2", None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        pytest.param("ibm-granite/granite-4.0-350m", None, marks=pytest.mark.slow),
        pytest.param("ibm-granite/granite-3.3-2b-instruct", 4, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM3-3B", 4, marks=pytest.mark.slow),
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", 2, marks=pytest.mark.slow),
    ],
)
def test_real_weights_give_the_same_logits(name, depth, hub_model, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(hub_model(name))([TEXT]).input_ids
    source = first_layers(name, depth, tmp_path) if depth else name
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), ids)
    model = Decoder(pretrained=source)
    params = model.initial_weights().transform({"params": shapes_of(model)})["params"]
    np.testing.assert_allclose(logits_of(model, params, ids), expected, atol=1e-5 * np.abs(expected).max())
