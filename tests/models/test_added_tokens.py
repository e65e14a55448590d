"""`model.add_tokens`. The parity tests load the exports in transformers and peft."""

import json
import math
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.decoding import load, pack, shapes_of
from tests.tiny import tiny_llama, tiny_tokenizer
from tests.toy import assert_close, assert_same, column, tiny_dpo, train_config
from trainer import __main__ as commands
from trainer.core import trees
from trainer.data import Text
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError
from trainer.models import Decoder, FromPretrained

KNOWN = len(tiny_tokenizer())
TOKENS = [" and blue", "<never used>"]
TABLES = {"model.embed_tokens.embedding": "model.embed_tokens.weight", "lm_head.embedding": "lm_head.weight"}


def tensors(folder):
    return safetensors.numpy.load_file(pathlib.Path(folder, "model.safetensors"))


def loaded(model, source=None):
    shapes = jax.eval_shape(model.extend_params, shapes_of(model), jax.random.key(0))
    transform = FromPretrained(source=str(source or model.pretrained), model=model)
    return trees.flatten(transform.transform({"params": shapes})["params"])


@pytest.mark.parametrize(("stored", "grown"), [(KNOWN, KNOWN + 2), (288, 320), (320, 320)])
def test_a_table_grows_only_if_it_must_and_new_tokens_start_as_their_pieces(stored, grown, tmp_path):
    source = tiny_llama(tmp_path, vocab_size=stored, tie_word_embeddings=False)
    params = loaded(Decoder(pretrained=source, add_tokens=TOKENS))
    pieces = tiny_tokenizer().convert_tokens_to_ids(["Ġand", "Ġblue"])
    for path, name in TABLES.items():
        old, new = tensors(source)[name], np.asarray(params[path])
        expected = np.concatenate([old, np.tile(old.mean(0), (grown - stored, 1))])
        known = [piece for piece in pieces if piece < stored]
        expected[KNOWN] = old[known].mean(0) if known else old.mean(0)
        np.testing.assert_allclose(np.delete(new, KNOWN + 1, 0), np.delete(expected, KNOWN + 1, 0), atol=1e-7)


def test_padding_rows_have_no_probability_and_are_not_exported(tmp_path):
    source = tiny_llama(tmp_path / "base", vocab_size=288, tie_word_embeddings=False)
    model = Decoder(pretrained=source, add_tokens=TOKENS)
    params, batch = trees.unflatten(loaded(model)), pack([[([1, 5], [299, 7, 2])]], 8)
    assert len(params["lm_head"]["embedding"]) == 320
    model.export(params, tmp_path / "export")
    assert model.check_export(params, tmp_path / "export") == 0
    exported = Decoder(pretrained=str(tmp_path / "export"))
    assert exported.config.vocab_size == len(Tokenizer.load(tmp_path / "export").hf) == 300

    def scored(model, params):
        def total(params):
            output = model.apply({"params": params}, batch | {"temperature": np.full((1, 8), 0.5)})
            return (output.scores.log_prob + output.scores.mean_logit).sum(), (
                output.scores,
                output.lazy_logits.compute(),
            )

        return jax.jit(jax.grad(total, has_aux=True))(params)

    (ours, our_output), (theirs, their_output) = scored(model, params), scored(exported, load(exported))
    assert_close(our_output, their_output)
    assert_close(ours["lm_head"]["embedding"], np.pad(theirs["lm_head"]["embedding"], [(0, 20), (0, 0)]))
    assert_same(
        loaded(model, source=tmp_path / "export")["lm_head.embedding"][:300], params["lm_head"]["embedding"][:300]
    )


@pytest.mark.end_to_end
def test_dpo_with_lora_trains_the_new_rows_alone_and_the_adapter_can_be_continued(tmp_path, capsys):
    source, run = tiny_llama(tmp_path / "base", vocab_size=KNOWN), tmp_path / "run"
    fields = [f"model.add_tokens={TOKENS}", "model.lora_rank=2", "num_train_steps=3", "log_metrics_every=1"]
    built, state = train_config("dpo", run, *tiny_dpo(source, tmp_path), *fields, "eval_ds=None")
    assert column(run, "losses/total")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert any(KNOWN in example.tokens["input_ids"] for example in built.train_ds.dataset.examples)

    rows, name = np.asarray(state.params["model"]["embed_tokens"]["new_rows"]), "model.embed_tokens.weight"
    assert np.abs(rows - loaded(built.model)["model.embed_tokens.new_rows"]).max() > 1e-3
    np.testing.assert_array_equal(tensors(run / "export")[name][:KNOWN], tensors(source)[name])
    np.testing.assert_array_equal(tensors(run / "export")[name][KNOWN : KNOWN + 2], rows)
    assert Tokenizer.load(run / "export").encode("it and blue")[-1] == KNOWN

    continued = loaded(Decoder(pretrained=str(run / "export/adapter")))
    np.testing.assert_array_equal(continued["model.embed_tokens.new_rows"], rows)
    restarted = loaded(built.model, source=run / "export")  # A checkpoint that has the tokens keeps its vectors.
    np.testing.assert_array_equal(restarted["model.embed_tokens.new_rows"], rows)

    assert commands.main(["sample", str(run), "it and blue", "--max_new_tokens=2"]) == 0, capsys.readouterr().err
    pathlib.Path(source).rename(tmp_path / "moved")
    assert commands.main(["export", str(run), str(tmp_path / "again")]) == 0, capsys.readouterr().err
    np.testing.assert_array_equal(tensors(tmp_path / "again")[name], tensors(run / "export")[name])


def test_the_token_cache_notices_the_tokens(tiny_model):
    def ids(tokens):
        pipeline = Text(source=[{"text": "it and blue"}], tokenizer=tiny_model, add_tokens=tokens, batch_size=1)
        return pipeline.dataset.examples[0].tokens["input_ids"].tolist()

    assert KNOWN not in ids([]) and KNOWN in ids(TOKENS) and KNOWN + 1 in ids(TOKENS[::-1])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["<a>", "<a>"], "'<a>' more than once"),
        ([""], "not empty"),
        ("<a>", "must be a list"),
        (["<|im_end|>"], "already a token"),
        ([" blue"], "already a token"),
        (["naïve"], "read it back as"),
    ],
)
def test_a_bad_token_is_named(tokens, message, tiny_model):
    with pytest.raises(ConfigError, match=message):
        Decoder(pretrained=tiny_model, add_tokens=tokens).added_tokens()


def test_tokens_need_a_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for model, message in [(Decoder(), "needs model.pretrained"), (Decoder(pretrained=str(tmp_path)), "own tokenizer")]:
        with pytest.raises(ConfigError, match=message):
            shapes_of(model.clone(add_tokens=TOKENS))
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        Text(path="unread.txt", add_tokens=TOKENS, batch_size=1).token_spec()


@pytest.mark.parametrize(("ours", "theirs"), [(TOKENS, []), ([], TOKENS), (TOKENS, TOKENS[::-1])])
def test_the_model_and_the_pipeline_must_add_the_same_tokens(ours, theirs, tiny_model):
    pipeline = Text(path="unread.txt", tokenizer=tiny_model, add_tokens=theirs, batch_size=1)
    with pytest.raises(ConfigError, match="but the pipeline adds"):
        Decoder(pretrained=tiny_model, add_tokens=ours).check_pipeline(pipeline)
