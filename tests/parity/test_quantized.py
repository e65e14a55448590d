"""Quantized weights against bitsandbytes, and their adapter in peft."""

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.families import CASES
from tests.tiny import tiny_llama
from trainer.core import trees
from trainer.core.quantized import Quantized, is_lazy
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
bitsandbytes = pytest.importorskip("bitsandbytes")

from tests.parity.decoders import IDS, make, reload, their_logits, with_trained_adapters  # noqa: E402


@pytest.fixture(autouse=True)
def without_compiling():
    """bitsandbytes would compile its operations for each shape, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(256, 576), (48, 40), (5, 24)])  # Blocks in rows, across rows, and a short last one.
def test_values_are_those_of_bitsandbytes(shape, dtype):
    weights = (np.random.default_rng(0).standard_t(4, shape) / 50).astype(dtype)
    theirs, functional = torch.tensor(weights.astype(np.float32)), bitsandbytes.functional
    nf4 = functional.dequantize_4bit(*functional.quantize_4bit(theirs, blocksize=64, quant_type="nf4"))
    np.testing.assert_array_equal(Quantized.of(weights, "nf4").values(), nf4)
    codes, scales, _ = functional.int8_vectorwise_quant(theirs)
    np.testing.assert_array_equal(Quantized.of(weights, "int8").codes, codes)
    np.testing.assert_array_equal(
        Quantized.of(weights, "int8").values(), functional.int8_vectorwise_dequant(codes, scales)
    )


def test_peft_makes_the_exported_model_over_a_4_bit_base_and_loads_over_the_original(tmp_path, monkeypatch):
    # On a processor that has such instructions, bitsandbytes would multiply in bfloat16.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    base, ids = tiny_llama(tmp_path / "base", hidden_size=64, tie_word_embeddings=False), [[5, 9, 200, 7]]
    model, random = Decoder(pretrained=base, lora_rank=2, quantize="nf4"), np.random.default_rng(0)
    frozen, adapters = trees.partition(load(model), model.is_frozen)
    adapters = jax.tree.map(lambda leaf: random.normal(0, 0.1, leaf.shape).astype(np.float32), adapters)
    model.export(params := trees.merge(frozen, adapters), tmp_path / "export")
    load_theirs = transformers.AutoModelForCausalLM.from_pretrained

    def adapted(**options):
        return their_logits(
            peft.PeftModel.from_pretrained(load_theirs(base, **options), tmp_path / "export/adapter"), ids
        )

    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trained, merged = logits_of(model, params, ids), their_logits(load_theirs(tmp_path / "export"), ids)
    np.testing.assert_allclose(adapted(quantization_config=in_4_bits, device_map="cpu"), trained, atol=2e-5)
    np.testing.assert_allclose(merged, trained, atol=2e-5)
    plain = Decoder(pretrained=base, lora_rank=2)
    over_original = logits_of(plain, trees.merge(trees.partition(load(plain), plain.is_frozen)[0], adapters), ids)
    np.testing.assert_allclose(adapted(), over_original, atol=2e-5)
    assert abs(over_original - trained).max() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt_oss", "gemma4_experts", "qwen3_next", "lfm2"])
def test_families_with_fused_transposed_or_unusual_layers(name, tmp_path):
    theirs = make(name, tmp_path / "base")
    model = Decoder(pretrained=str(tmp_path / "base"), lora_rank=4, quantize="nf4")
    params = with_trained_adapters(load(model))
    flat = trees.flatten(params)
    assert all(is_lazy(flat[path.replace("lora_A", "weight")]) for path in flat if path.endswith("lora_A"))
    assert all(is_lazy(leaf) for path, leaf in flat.items() if ".experts.w" in path)
    model.export(params, tmp_path / "export")
    merged = their_logits(reload(tmp_path / "export", CASES[name].auto))
    np.testing.assert_allclose(logits_of(model, params, IDS), merged, atol=2e-5)
    plain = Decoder(pretrained=str(tmp_path / "base"), lora_rank=4)
    over_original = trees.merge(
        trees.partition(load(plain), plain.is_frozen)[0], trees.partition(params, model.is_frozen)[1]
    )
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "export/adapter")
    np.testing.assert_allclose(their_logits(adapted), logits_of(plain, over_original, IDS), atol=2e-5)
