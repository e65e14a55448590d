"""peft makes of a trained adapter what transformers makes of the merged export."""

import re

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.tiny import tiny_llama
from tests.tiny_bert import tiny_bert
from tests.toy import train_config
from trainer.core import trees
from trainer.models import Decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.parity.decoders import perturb, their_logits  # noqa: E402
from tests.parity.test_t5 import FLAN, tiny_t5  # noqa: E402


@pytest.mark.parametrize(("task", "auto"), [("classify", "SequenceClassification"), ("dpo_seq2seq", "Seq2SeqLM")])
def test_the_adapter_gives_the_merged_models_logits(task, auto, hub_model, tmp_path):
    source = tiny_bert(tmp_path / "base") if task == "classify" else tiny_t5(tmp_path / "base", hub_model(FLAN))
    fields = [f"model.pretrained={source}", "model.lora_rank=2", "num_train_steps=2", "schedules.learning_rate=0.05"]
    fields += ["model.lora_dropout=0.1"]
    train_config(task, tmp_path / "run", *fields, "model.add_tokens=['e t']", "eval_ds=None", "train_ds.batch_size=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/export/adapter")
    load, ids = (
        getattr(transformers, f"AutoModelFor{auto}").from_pretrained,
        torch.tensor([tokenizer.encode("are the")]),
    )
    assert len(tokenizer) - 1 in ids
    inputs = {"input_ids": ids} | ({} if task == "classify" else {"decoder_input_ids": ids})
    merged = load(tmp_path / "run/export")
    base = load(source, num_labels=merged.config.num_labels)
    base.resize_token_embeddings(merged.config.vocab_size)
    before = base(**inputs).logits.detach()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/export/adapter")(**inputs).logits.detach()
    np.testing.assert_allclose(adapted, merged(**inputs).logits.detach(), atol=1e-4)
    assert (adapted - before).abs().max() > 1e-2


@pytest.mark.parametrize("tied", [False, True])
def test_a_continued_adapter_keeps_and_trains_the_modules_that_it_saved(tied, tmp_path):
    base, ids = tiny_llama(tmp_path / "base", tie_word_embeddings=tied), [[5, 9, 200, 7]]
    load_theirs = transformers.AutoModelForCausalLM.from_pretrained
    saved = ["embed_tokens", "norm", *([] if tied else ["lm_head"])]
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=saved, ensure_weight_tying=tied)
    theirs = perturb(perturb(peft.get_peft_model(load_theirs(base), settings), only="lora_"), only="modules_to_save")
    theirs.save_pretrained(tmp_path / "adapter")
    model = Decoder(pretrained=str(tmp_path / "adapter"))
    params = trees.flatten(load(model))
    np.testing.assert_allclose(logits_of(model, trees.unflatten(params), ids), their_logits(theirs, ids), atol=2e-5)
    trained = {path: 1.1 * leaf for path, leaf in params.items() if not model.is_frozen(path)}
    assert sum(leaf.size for leaf in trained.values()) == theirs.get_nb_trainable_parameters()[0]

    model.export(params := trees.unflatten(params | trained), tmp_path / "export")
    adapted = peft.PeftModel.from_pretrained(load_theirs(base), tmp_path / "export/adapter")
    for each in (adapted, load_theirs(tmp_path / "export")):
        np.testing.assert_allclose(logits_of(model, params, ids), their_logits(each, ids), atol=2e-5)


def test_with_the_same_masks_dropout_gives_pefts_logits_and_gradient(tiny_model, tmp_path):
    ids, load_theirs = np.array([[5, 9, 200, 7]]), transformers.AutoModelForCausalLM.from_pretrained
    settings = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.3)
    theirs = perturb(peft.get_peft_model(load_theirs(tiny_model), settings), only="lora_").train()
    theirs.save_pretrained(tmp_path)
    model = Decoder(pretrained=str(tmp_path), remat=True)
    params = trees.flatten(model.training_params(load(model), jax.random.key(0)))

    for name, module in theirs.named_modules():
        if found := re.search(r"layers\.(\d)\.(.*\.lora_dropout)\.default$", name):
            stack = params[f"model.layers.{found[2]}"]
            ours = stack.replace(key_data=stack.key_data[int(found[1])])

            def drop(module, inputs, output, ours=ours):
                is_kept = np.asarray(ours(np.ones(output.shape))) != 0
                return inputs[0] * torch.tensor(is_kept) / (1 - module.p)

            module.register_forward_hook(drop)
    expected = theirs(torch.tensor(ids)).logits
    expected.square().mean().backward()

    def loss(trained):
        logits = model.apply({"params": trees.unflatten(params | trained)}, ids, method="logits")
        return (logits**2).mean(), logits

    trained = {path: leaf for path, leaf in params.items() if not model.is_frozen(path)}
    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(trained)
    np.testing.assert_allclose(logits, expected.detach(), atol=2e-5)
    assert abs(logits - logits_of(model, load(model), ids)).max() > 1e-2
    for name, weight in theirs.named_parameters():
        if weight.requires_grad:
            layer, path = re.search(r"layers\.(\d)\.(.*)\.default", name).groups()
            np.testing.assert_allclose(gradients[f"model.layers.{path}"][int(layer)], weight.grad, atol=1e-6)
