"""How much of a DPO run's reward margin its export keeps, as transformers scores it. It needs torch.

python -m trainer.main --cfg=dpo --cfg.workdir=runs/margin --cfg.num_train_steps=8 --cfg.eval_ds=None
python experiments/export_margin/kept_margin.py runs/margin

For LoRA, train with --cfg.num_train_steps=4 --cfg.model.lora_rank=16 --cfg.schedules.learning_rate.peak=5e-5.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import torch
import transformers

from trainer.tokens.batch import CHOSEN, PROMPT, REJECTED
from trainer.train.saved_run import SavedRun

BETA = 0.1


@torch.no_grad()
def preference(folder, pairs, *, weights=torch.float32, arithmetic=torch.float32):
    """The mean of log p(chosen) - log p(rejected), with the folder's weights loaded in one dtype and run in another."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=arithmetic)
    for weight in model.parameters():
        weight.copy_(weight.to(weights))
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def log_prob(pair, branch):
        kept = np.isin(pair["branch_ids"], [PROMPT, branch])
        ids, labels = (torch.tensor(pair[name][kept], device=model.device).long() for name in ("input_ids", "labels"))
        logits = model(ids[None]).logits[0, :-1].float()
        return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum").item()

    return np.mean([log_prob(pair, CHOSEN) - log_prob(pair, REJECTED) for pair in pairs])


def main(run, count, dtypes):
    saved = SavedRun(str(run))
    with saved.where_launched():
        data, base = saved.trainer.datasets.train, saved.trainer.model.pretrained
        pairs = [data.examples[number].tokens for number in data.numbers[:count]]

    def margin(folder, **loading):
        return BETA * (preference(folder, pairs, **loading) - before[loading.get("arithmetic", torch.float32)])

    def report(name, folder, **loading):
        kept = margin(folder, **loading)
        print(f"{name}: margin {kept:.3f}, {kept / trained:.1%} of the trained one", flush=True)

    def exported(dtype):
        folder = pathlib.Path(scratch, dtype)
        subprocess.run([sys.executable, "-m", "trainer", "export", run, folder, f"--dtype={dtype}"], check=True)
        return folder

    before = {dtype: preference(base, pairs, arithmetic=dtype) for dtype in (torch.float32, torch.bfloat16)}
    with tempfile.TemporaryDirectory() as scratch:
        trained = margin(exact := exported("float32"))
        print(f"float32: margin {trained:.3f}")
        report("the run's export, in bfloat16 weights", run / "export", weights=torch.bfloat16)
        report("the run's export, in bfloat16 weights and arithmetic", run / "export", arithmetic=torch.bfloat16)
        for dtype in dtypes:
            report(dtype, exported(dtype))
            report(f"{dtype}, rounded to the nearest", exact, weights=getattr(torch, dtype))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=pathlib.Path)
    parser.add_argument("--pairs", type=int, default=16, help="how many of the first training pairs to score")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float16"], help="other exports to compare")
    flags = parser.parse_args()
    main(flags.run, flags.pairs, flags.dtypes)
