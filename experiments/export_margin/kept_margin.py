"""How much of a DPO run's reward margin each dtype of export keeps, as transformers scores it. It needs torch.

python -m trainer.main --cfg=dpo --cfg.workdir=runs/margin --cfg.num_train_steps=8 --cfg.eval_ds=None
python experiments/export_margin/kept_margin.py runs/margin

For LoRA, train with --cfg.num_train_steps=4 --cfg.model.lora_rank=16 --cfg.schedules.learning_rate.peak=5e-5.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import torch
import transformers

PAIRS, BETA = 16, 0.1


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def rounded(model, dtype):
    for weight in model.parameters():
        weight.copy_(weight.to(dtype))
    return model


@torch.no_grad()
def preference(model, tokenizer, pairs):
    """The mean of log p(chosen) - log p(rejected)."""

    def log_prob(prompt, answer):
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(prompt + answer)["input_ids"])
        return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()

    gaps = [log_prob(pair["prompt"], pair["chosen"]) - log_prob(pair["prompt"], pair["rejected"]) for pair in pairs]
    return sum(gaps) / len(gaps)


def main(run):
    config = json.loads((run / "config.json").read_text())["config"]
    sample = pathlib.Path(__file__).parents[2] / "configs/samples/preferences.jsonl"
    pairs = [json.loads(line) for line in sample.read_text().splitlines()[:PAIRS]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export")
    before = preference(load(config["model"]["pretrained"]), tokenizer, pairs)
    trained = BETA * (preference(load(run / "export"), tokenizer, pairs) - before)
    print(f"float32: margin {trained:.3f}")

    def report(name, model):
        margin = BETA * (preference(model, tokenizer, pairs) - before)
        print(f"{name}: margin {margin:.3f}, {margin / trained:.1%} of the trained one", flush=True)

    for dtype in ("bfloat16", "float16"):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-m", "trainer", "export", run, folder, f"--dtype={dtype}"], check=True)
            report(dtype, load(folder))
        report(f"{dtype}, rounded to the nearest", rounded(load(run / "export"), getattr(torch, dtype)))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
