"""A run on a multimodal Gemma 4 checkpoint that is laid out as the published ones are."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.families.gemma import SMALL
from tests.tiny import tiny_tokenizer
from tests.toy import train_config, write_pairs
from trainer.hf.checkpoint import list_tensors

pytest.importorskip("torch")

from tests.parity.decoders import make, reload


def contents(folder):
    return {name: tensor.read(()) for name, tensor in list_tensors(folder).items()}


@pytest.mark.slow
def test_training_leaves_the_layer_scalars_and_what_it_does_not_use(tmp_path):
    """The published config has `global_head_dim`, and the layers that reuse keys may have projections all the same."""
    source, size = tmp_path / "source", len(tiny_tokenizer())
    text = SMALL | {"vocab_size": size, "vocab_size_per_layer_input": size}
    make("gemma4", tmp_path / "saved", text_config=text)
    tiny_tokenizer().save_pretrained(source)
    config = json.loads((tmp_path / "saved/config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"text_config": text}))
    before = contents(tmp_path / "saved")
    unused = {name.replace("layers.1.", "layers.4."): x for name, x in before.items() if ".1.self_attn.k_" in name}
    before |= unused
    safetensors.numpy.save_file(before, source / "model.safetensors", metadata={"format": "pt"})

    fields = [f"model.pretrained={source}", f"train_ds.path={write_pairs(tmp_path / 'pairs.jsonl')}", "eval_ds=None"]
    fields += ["train_ds.batch_size=2", "num_train_steps=3", "schedules.learning_rate.peak=1e-3", "model.remat=True"]
    train_config("dpo", tmp_path / "run", *fields, "precision=bfloat16", "train_ds.microbatch_tokens=128")

    after = contents(tmp_path / "run/export")
    assert after.keys() == before.keys() and len(unused) == 2
    same = {name for name in before if np.array_equal(before[name], after[name])}
    others = {name for name in before if "language_model" not in name and "lm_head" not in name}
    assert same == others | unused.keys() | {f"model.language_model.layers.{n}.layer_scalar" for n in range(6)}
    reload(tmp_path / "run/export")
