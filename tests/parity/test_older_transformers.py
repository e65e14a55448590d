"""Exports load in transformers 4.57 as their sources do, and give the outputs that they give in 5."""

import json
import os
import pathlib
import shutil
import sys

import numpy as np

OLDER = pathlib.Path(sys.prefix, "transformers-4")
CHAT = [{"role": "user", "content": "Is the sky blue?"}]


def outputs_of(folder, auto):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    text = tokenizer.apply_chat_template(CHAT, tokenize=False) if tokenizer.chat_template else CHAT[0]["content"]
    ids = torch.tensor([tokenizer(text).input_ids])
    logits = model.float()(ids, **({"decoder_input_ids": ids} if auto == "Seq2SeqLM" else {})).logits
    ends = model.generation_config.eos_token_id if model.can_generate() else None
    return {"ids": ids.tolist(), "ends": ends, "logits": logits.flatten()[-300:].tolist()}


def with_real_tokenizer(folder, name):
    """The tokenizer's files as they were published, which both versions read."""
    from trainer.export.tokenizer import FILES
    from trainer.hf import hub

    for pattern in FILES:
        for file in folder.glob(pattern):
            file.unlink()
        for file in hub.tokenizer_folder(name).glob(pattern):
            shutil.copyfile(file, folder / file.name)
    return folder


def test_exports_give_the_same_tokens_logits_and_end_tokens_in_both_versions(hub_model, tmp_path):
    from tests.conftest import unavailable
    from tests.parity.test_t5 import FLAN, tiny_t5
    from tests.tiny import tiny_llama
    from tests.toy import run, tiny_dpo, train_config, write_rows

    if not OLDER.is_dir():
        unavailable(f"{OLDER} is absent; `make parity` installs it")
    smol = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_llama(tmp_path / "llama", smol, eos_token_id=0)
    (tmp_path / "llama/generation_config.json").write_text('{"eos_token_id": 0, "_from_model_config": true}')
    tiny_t5(tmp_path / "t5", hub_model(FLAN))
    llama, t5 = with_real_tokenizer(tmp_path / "llama", smol), with_real_tokenizer(tmp_path / "t5", FLAN)
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": [*CHAT, {"role": "assistant", "content": "Yes."}]}])
    short = ["num_train_steps=1", "eval_ds=None", "train_ds.batch_size=1"]
    train_config("sft", tmp_path / "sft", f"model.pretrained={llama}", f"train_ds.path={chats}", *short)
    train_config("dpo_seq2seq", tmp_path / "dpo", *tiny_dpo(t5, tmp_path), "model.lora_rank=2", *short)

    exports = {str(tmp_path / "sft/export"): "CausalLM", str(tmp_path / "dpo/export"): "Seq2SeqLM"}
    paths = os.pathsep.join([str(OLDER), str(pathlib.Path(__file__).parents[2])])
    output = run(json.dumps(exports), module="tests.parity.test_older_transformers", PYTHONPATH=paths)
    version, results = json.loads(output.splitlines()[-1])
    assert version.startswith("4.57") and results[0]["ends"] == [0, 2]
    for older, (folder, auto) in zip(results, exports.items(), strict=True):
        newer = outputs_of(folder, auto)
        np.testing.assert_allclose(older.pop("logits"), newer.pop("logits"), atol=1e-4)
        assert older == newer


if __name__ == "__main__":
    import transformers

    print(json.dumps([transformers.__version__, [outputs_of(*each) for each in json.loads(sys.argv[1]).items()]]))
