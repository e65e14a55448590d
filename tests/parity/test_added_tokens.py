"""With added tokens, the export and its adapter give our logits in transformers and peft."""

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.tiny import tiny_tokenizer
from trainer.core import trees
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.parity.test_decoder import CONFIGS, perturb, reload, their_logits  # noqa: E402

TOKENS, TEXT = ["<sql>", "\n\n\n", "naïve 日本"], "the<sql> naïve 日本\n\n\n"


@pytest.mark.parametrize(
    ("family", "spare_rows", "rank"), [("llama", 0, None), ("llama", 0, 2), ("gemma3", 9, 2), ("gpt2", 0, 2)]
)
def test_exports_load_with_their_tokenizer_and_give_our_logits(family, spare_rows, rank, tmp_path):
    base, export, known = tmp_path / "base", tmp_path / "export", len(tiny_tokenizer())
    config = transformers.AutoConfig.for_model(**CONFIGS[family] | {"vocab_size": known + spare_rows})
    perturb(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(base)
    tiny_tokenizer().save_pretrained(base)

    model, random = Decoder(pretrained=str(base), add_tokens=TOKENS, lora_rank=rank), np.random.default_rng(0)
    frozen, trained = trees.partition(load(model), model.is_frozen)
    trained = jax.tree.map(lambda leaf: leaf + random.normal(0, 0.1, leaf.shape).astype(np.float32), trained)
    model.export(params := trees.merge(frozen, trained), export)

    tokenizer = transformers.AutoTokenizer.from_pretrained(export / "adapter" if rank else export)
    ids = [tokenizer.encode(TEXT)]
    assert [token - known for token in ids[0] if token >= known] == [0, 2, 1] and tokenizer.decode(ids[0]) == TEXT
    ours = logits_of(model, params, ids)
    np.testing.assert_allclose(ours, their_logits(reload(export), ids), atol=2e-5)
    if rank:
        adapted = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(export / "adapter"), ids)
        np.testing.assert_allclose(ours[..., : len(tokenizer)], adapted[..., : len(tokenizer)], atol=2e-5)
