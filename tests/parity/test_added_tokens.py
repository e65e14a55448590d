"""With added tokens, the export and its adapter give our logits in transformers and peft."""

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of, pack
from tests.families import CASES
from tests.tiny import name_base, tiny_tokenizer
from trainer.core import trees
from trainer.models import T5, Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.parity.decoders import make, reload, their_logits  # noqa: E402
from tests.parity.test_t5 import tiny_t5  # noqa: E402

TOKENS, TEXT = ["<sql>", "\n\n\n", "naïve 日本"], "the<sql> naïve 日本\n\n\n"


@pytest.mark.parametrize(
    ("family", "spare_rows", "rank"),
    [
        *[("llama", 0, None), ("llama", 0, 2), ("llama", 1, 2), ("gemma2", 9, 2), ("gpt2", 0, 2)],
        pytest.param("gemma4_text", 0, 2, marks=pytest.mark.slow),
    ],
)
def test_exports_load_with_their_tokenizer_and_give_our_logits(family, spare_rows, rank, tmp_path):
    base, export, known = tmp_path / "base", tmp_path / "export", len(tiny_tokenizer())
    make(family, base, **{name: known + spare_rows for name in CASES[family].config if name.startswith("vocab_size")})
    tiny_tokenizer().save_pretrained(base)

    model, random = Decoder(pretrained=str(base), add_tokens=TOKENS, lora_rank=rank), np.random.default_rng(0)
    frozen, trained = trees.partition(load(model), model.is_frozen)
    trained = jax.tree.map(lambda leaf: leaf + random.normal(0, 0.1, leaf.shape).astype(np.float32), trained)
    model.export(params := trees.merge(frozen, trained), export)

    tokenizer = transformers.AutoTokenizer.from_pretrained(export / "adapter" if rank else export)
    ids = [tokenizer.encode(TEXT)]
    assert [token - known for token in ids[0] if token >= known] == [0, 2, 1] and tokenizer.decode(ids[0]) == TEXT
    ours = logits_of(model, params, ids)
    assert ours.shape[-1] == max(len(tokenizer), known + spare_rows)
    np.testing.assert_allclose(ours, their_logits(reload(export), ids), atol=2e-5)
    if rank:
        adapted = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(name_base(export / "adapter", base)), ids)
        np.testing.assert_allclose(ours, adapted, atol=2e-5)


def test_a_t5_with_its_own_head_exports_its_new_rows_merged_and_says_that_there_is_no_adapter(
    tiny_model, tmp_path, capsys
):
    base = tiny_t5(tmp_path / "base", tiny_model, vocab_size=len(tiny_tokenizer()), tie_word_embeddings=False)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn_like(theirs.lm_head.weight))
    theirs.save_pretrained(base)
    model, batch = T5(pretrained=str(base), add_tokens=["<sql>"], lora_rank=2), pack([[([1], [2], [3])]], 4)
    batch |= {"encoder_input_ids": batch["input_ids"], "encoder_segment_ids": batch["segment_ids"]}
    shapes = jax.eval_shape(lambda key: model.extend_params(model.init(key, batch)["params"], key), jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    for table, value in [("shared", 2), ("lm_head", 3)]:
        params[table]["new_rows"] *= value
        params[table]["new_row_ids"] *= len(tiny_tokenizer())
    model.export(params, tmp_path / "export")
    assert "only the merged model" in capsys.readouterr().out and not (tmp_path / "export/adapter").exists()
    merged, new = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export"), len(tiny_tokenizer())
    assert (merged.encoder.embed_tokens.weight[new] == 2).all() and (merged.lm_head.weight[new] == 3).all()
