"""Five float32 updates of the shipped configs against TRL's trainers, and what transformers makes of the export."""

import json

import numpy as np
import pytest

from tests.tiny import tiny_llama
from tests.toy import logged, train_config, write_rows

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("trl")

from experiments.benchmark.run_trl import train as train_trl  # noqa: E402

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH = 5, 4
SHARED = {"loss": "losses/total", "grad_norm": "metrics/grad_norm"}
DPO_ONLY = {f"logps/{side}": f"metrics/logps/{side}" for side in ("chosen", "rejected")}


def say(role, content):
    return [{"role": role, "content": content}]


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def model_and_rate(request, tiny_model, hub_model):
    return (tiny_model, 1e-3) if request.param == "tiny" else (hub_model(SMOLLM), 5e-6)


def compare(task, model, rate, rows, folder, names, ours=(), **theirs):
    rows, ids = rows[: STEPS * BATCH], np.array([[5, 80, 41, 7, 99, 3]])
    run, state = train_config(
        task,
        folder / "run",
        *(f"model.pretrained={model}", f"train_ds.path={write_rows(folder / 'rows.jsonl', rows)}", "eval_ds=None"),
        *(f"train_ds.batch_size={BATCH}", "train_ds.shuffle=False", "train_ds.microbatch_tokens=256"),
        *(f"schedules.learning_rate={rate}", "precision=float32", "num_epochs=1", *ours),
    )
    settings = {"learning_rate": rate, "per_device_train_batch_size": BATCH, "max_steps": STEPS, "bf16": False}
    trl, _ = train_trl(task, model, rows, folder / "trl", gradient_checkpointing=False, **settings | theirs)
    for their_name, name in names.items():
        expected = [row[their_name] for row in trl.state.log_history if "loss" in row]
        np.testing.assert_allclose([row[name] for row in logged(folder / "run")], expected, rtol=1e-3, err_msg=name)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "export")
    logits = run.model.apply({"params": state.all_params}, ids, method="logits")
    expected = exported(torch.tensor(ids)).logits.detach().numpy()
    np.testing.assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())
    assert transformers.AutoTokenizer.from_pretrained(folder / "run" / "export").chat_template


def chat_pairs(shared_data):
    rows = json.loads((shared_data / "llms-from-scratch-preference" / "train.json").read_text())
    return [
        {
            "prompt": say("user", row["instruction"]),
            **{side: say("assistant", row[side]) for side in ("chosen", "rejected")},
        }
        for row in rows
    ]


def test_dpo_on_chats(model_and_rate, shared_data, tmp_path):
    compare("dpo", *model_and_rate, chat_pairs(shared_data), tmp_path, SHARED | DPO_ONLY)


def test_ipo_on_plain_text_with_untied_embeddings(shared_data, tmp_path):
    model = tiny_llama(tmp_path / "model", tie_word_embeddings=False)
    rows = [{name: f" {chat[0]['content']}" for name, chat in row.items()} for row in chat_pairs(shared_data)]
    compare("dpo", model, 1e-3, rows, tmp_path, SHARED | DPO_ONLY, ["train_losses.dpo.loss_type=ipo"], loss_type="ipo")


def test_sft_on_dolly(model_and_rate, shared_data, tmp_path):
    rows = map(json.loads, (shared_data / "dolly" / "train.jsonl").read_text().splitlines()[:200])
    chats = [
        {"prompt": say("user", row["instruction"]), "completion": say("assistant", row["response"])}
        for row in rows
        if len(row["instruction"] + row["response"]) < 300
    ]
    compare("sft", *model_and_rate, chats, tmp_path, SHARED)
