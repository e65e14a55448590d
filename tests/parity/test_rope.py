"""The kinds of rotary embedding against transformers, at the sizes of published models."""

import importlib

import jax
import numpy as np
import pytest

from tests.decoding import load, pack, random_pairs
from tests.families.base import VOCAB
from tests.parity.decoders import make, their_logits
from trainer.models import Decoder
from trainer.models.layers.rope import Rope, rotate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 65536}


@pytest.mark.parametrize(
    ("module", "prefix", "settings", "layer_type", "head_size"),
    [
        ("gpt_oss", "GptOss", None, None, 64),
        ("ministral3", "Ministral3", None, None, 128),
        ("gemma4", "Gemma4Text", None, "full_attention", 512),
        ("qwen3_5", "Qwen3_5Text", MROPE, None, 256),
        ("qwen3_5", "Qwen3_5Text", MROPE | YARN, None, 256),
    ],
)
def test_heads_turn_as_in_transformers(module, prefix, settings, layer_type, head_size):
    modeling = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    config = getattr(transformers, f"{prefix}Config")(rope_parameters=settings and dict(settings))
    torch.manual_seed(0)
    heads, positions = torch.randn(1, 1, 5, head_size), torch.tensor([[0, 1, 7, 60, 300]])
    rotary = getattr(modeling, f"{prefix}RotaryEmbedding")(config)
    if layer_type:
        expected = modeling.apply_rotary_pos_emb(heads, *rotary(heads, positions, layer_type))
    else:
        axes = positions.expand(3, -1, -1) if settings else positions
        expected, _ = modeling.apply_rotary_pos_emb(heads, heads, *rotary(heads, axes))

    rope = Rope.from_settings(config.rope_parameters.get(layer_type, config.rope_parameters), head_size, partial=True)
    ours = rotate(heads.numpy().swapaxes(1, 2), rope.table(positions.numpy()))
    # An angle of 300 has a float32 error of 3e-5.
    np.testing.assert_allclose(ours.swapaxes(1, 2), expected, atol=2e-4)


@pytest.mark.slow
def test_with_longrope_a_pair_is_scored_as_a_batch_of_its_two_sequences(tmp_path):
    """The frequencies change above 36 tokens. The second pair has exactly 36, and the first has 33 and 37."""
    theirs, pairs = make("phi3", tmp_path), random_pairs([(30, 3, 7), (30, 6, 2)], VOCAB)
    expected = []
    for prompt, *completions in pairs:
        longest = max(map(len, completions))
        logits = their_logits(theirs, [prompt + each + [0] * (longest - len(each)) for each in completions])
        for row, each in zip(jax.nn.log_softmax(logits[:, len(prompt) - 1 :]), completions, strict=True):
            expected.extend(np.asarray(row)[range(len(each)), each])
    model, batch = Decoder(pretrained=str(tmp_path)), pack([pairs], 80)
    scores = jax.jit(model.apply)({"params": load(model)}, batch).scores
    np.testing.assert_allclose(np.asarray(scores.log_prob)[batch["labels"] >= 0], expected, atol=2e-5)
