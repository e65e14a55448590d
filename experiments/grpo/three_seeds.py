"""Trains grpo_facts or agent with three seeds, and prints each run's held-out curve and time as a Markdown table.

python experiments/grpo/three_seeds.py grpo_facts runs/seeds
"""

import json
import pathlib
import subprocess
import sys
import time

METRICS = {"grpo_facts": "metrics/rewards/exact/mean", "agent": "metrics/reward"}


def main(name, folder, *flags):
    for seed in range(3):
        workdir, start = pathlib.Path(folder) / f"seed{seed}", time.monotonic()
        command = [
            "-m",
            "trainer.main",
            f"--cfg={name}",
            f"--cfg.seed={seed}",
            f"--cfg.workdir={workdir}",
            "--fresh",
        ]
        subprocess.run([sys.executable, *command, *flags], check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - start
        rows = map(json.loads, (workdir / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        curve = {row["step"]: row[METRICS[name]] for row in rows if row["split"] == "eval"}
        if seed == 0:
            print("| Seed |", *(f"Step {step} |" for step in curve), "Seconds |")
            print("|---" * (len(curve) + 2) + "|")
        print(f"| {seed} |", *(f"{value:.2f} |" for value in curve.values()), f"{seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
