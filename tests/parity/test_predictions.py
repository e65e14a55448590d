"""`Trainer.predict` against transformers, on the exported model and one row at a time."""

import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from tests.toy import train_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["the film is fine", "no", "paris is in france and rome is in italy"]


def trained(task, source, folder, *overrides):
    fields = [f"model.pretrained={source}", "num_train_steps=1", "eval_ds=None", "train_ds.batch_size=2"]
    fields += ["train_ds.max_length=96", "train_ds.microbatch_tokens=96"]
    return train_config(task, folder / "run", *fields, *overrides)[0], str(folder / "run/export")


def test_labels_and_scores(tmp_path):
    run, export = trained("classify", tiny_bert(tmp_path / "bert"), tmp_path)
    theirs = transformers.pipeline("text-classification", export, top_k=None)(TEXTS)
    for ours, ranked in zip(run.predict(TEXTS), theirs, strict=True):
        assert ours["label"] == ranked[0]["label"]
        assert ours["scores"] == pytest.approx({each["label"]: each["score"] for each in ranked}, abs=1e-5)


def test_rewards(tiny_model, tmp_path):
    run, export = trained("reward", tiny_model, tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    chats = [[{"role": "user", "content": "it is"}, {"role": "assistant", "content": text}] for text in TEXTS]
    ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    theirs = [model(torch.tensor([each])).logits.item() for each in ids]
    *single, pair = run.predict([*({"messages": chat} for chat in chats), {"chosen": chats[0], "rejected": chats[2]}])
    ours = [*(row["reward"] for row in single), pair["chosen_reward"], pair["rejected_reward"]]
    np.testing.assert_allclose(ours, [*theirs, theirs[0], theirs[2]], atol=1e-5)
