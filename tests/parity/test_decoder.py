"""The decoder against transformers, in what doesn't depend on the family. `test_families.py` has the rest."""

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.parity.decoders import IDS, make, perturb, reload, their_logits
from trainer.core import trees
from trainer.models import Decoder
from trainer.sampling.settings import SamplingSettings, filtered

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.mark.parametrize(
    "filters",
    [{"top_k": 7}, {"top_k": 5000}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 40, "top_p": 0.8, "min_p": 0.1}],
)
def test_the_filters_leave_the_distribution_that_those_of_transformers_do(filters):
    logits = 2 * np.random.default_rng(0).standard_normal((16, 1000), np.float32)
    if list(filters) == ["top_k"]:
        logits = logits.round(1)  # Both keep all tokens that tie with the last.
    kinds = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    theirs = transformers.TemperatureLogitsWarper(0.7)(None, torch.tensor(logits))
    for name, value in filters.items():
        theirs = getattr(transformers, kinds[name])(value)(None, theirs)
    ours = jax.jit(filtered, static_argnums=0)(SamplingSettings(temperature=0.7, **filters), logits)
    np.testing.assert_array_equal(np.isfinite(ours), theirs.isfinite())
    np.testing.assert_allclose(jax.nn.softmax(ours), theirs.softmax(-1), atol=1e-6)


@pytest.mark.parametrize("num_experts", [None, 4])
def test_a_model_from_scratch_exports(num_experts, tmp_path):
    model = Decoder(width=32, depth=2, key_heads=2, num_experts=num_experts)
    params = load(model)
    model.export(params, tmp_path)
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(reload(tmp_path)), atol=1e-5)


def test_training_continues_from_a_peft_adapter(tmp_path):
    make("llama", tmp_path / "base")
    settings = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=["q_proj", "down_proj"])
    theirs = perturb(peft.get_peft_model(reload(tmp_path / "base"), settings), only="lora_")
    theirs.save_pretrained(tmp_path / "adapter")
    model = Decoder(pretrained=str(tmp_path / "adapter"))
    params = load(model)
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(theirs), atol=2e-5)
    trained = sum(leaf.size for path, leaf in trees.flatten(params).items() if not model.is_frozen(path))
    assert trained == theirs.get_nb_trainable_parameters()[0]
