"""Encoder-decoder DPO against transformers' T5."""

import numpy as np
import pytest

from tests.toy import logged, train_config, write_rows

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FLAN = "google/flan-t5-small"
ROWS = [
    {
        "prompt": "Translate to German: " + "the house is small, " * n,
        "chosen": "Das Haus ist klein. " * (4 - n),
        "rejected": f"No {n}",
    }
    for n in range(4)
]


def tiny_t5(folder, tokenizer, **settings):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, relative_attention_num_buckets=8, **sizes, **settings)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def log_probs(folder):
    """The model, and each pair's chosen and rejected log-probability."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(prompt, answer):
        labels = tokenizer(answer, return_tensors="pt").input_ids
        return -model(**tokenizer(prompt, return_tensors="pt"), labels=labels).loss * labels.numel()

    return model, torch.stack(
        [torch.stack([score(r["prompt"], r[side]) for side in ("chosen", "rejected")]) for r in ROWS]
    )


@pytest.mark.parametrize("kind", ["original", pytest.param("flan", marks=pytest.mark.slow)])
def test_log_probabilities_gradient_and_export_match(kind, hub_model, tmp_path):
    source = hub_model(FLAN) if kind == "flan" else tiny_t5(tmp_path / "source", hub_model(FLAN))
    rows, run = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    data = (f"train_ds.path={rows}", f"eval_ds.path={rows}", "train_ds.batch_size=4", "train_ds.microbatch_tokens=64")
    train_config("dpo_seq2seq", run, f"model.pretrained={source}", *data, "schedules.learning_rate=1e-4")
    model, before = log_probs(source)
    ratios = before - before.detach()
    (-torch.nn.functional.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean()).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).double().norm()
    np.testing.assert_allclose(logged(run)[0]["metrics/grad_norm"], norm, rtol=1e-3)
    for split, expected in [("train", before), ("eval", log_probs(run / "export")[1])]:
        ours = [logged(run, split)[0][f"metrics/logps/{side}"] for side in ("chosen", "rejected")]
        np.testing.assert_allclose(ours, expected.mean(0).detach(), rtol=1e-5)
    assert logged(run, "eval")[0]["metrics/rewards/margin"] > 0
