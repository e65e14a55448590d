"""peft makes of an encoder's or T5's trained adapter what transformers makes of the merged export."""

import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import train_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.parity.test_t5 import FLAN, tiny_t5  # noqa: E402


@pytest.mark.parametrize(("task", "auto"), [("classify", "SequenceClassification"), ("dpo_seq2seq", "Seq2SeqLM")])
def test_the_adapter_gives_the_merged_models_logits(task, auto, hub_model, tmp_path):
    source = tiny_bert(tmp_path / "base") if task == "classify" else tiny_t5(tmp_path / "base", hub_model(FLAN))
    fields = [f"model.pretrained={source}", "model.lora_rank=2", "num_train_steps=2", "schedules.learning_rate=0.05"]
    train_config(task, tmp_path / "run", *fields, "eval_ds=None", "train_ds.batch_size=1")
    load, ids = getattr(transformers, f"AutoModelFor{auto}").from_pretrained, torch.tensor([[2, 9, 14, 3]])
    inputs = {"input_ids": ids} | ({} if task == "classify" else {"decoder_input_ids": ids})
    merged = load(tmp_path / "run/export")
    base = load(source, config=merged.config)
    before = base(**inputs).logits.detach()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/export/adapter")(**inputs).logits.detach()
    np.testing.assert_allclose(adapted, merged(**inputs).logits.detach(), atol=1e-4)
    assert (adapted - before).abs().max() > 1e-2
