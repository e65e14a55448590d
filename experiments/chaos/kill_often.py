"""Kills a run again and again, and checks that it ends as an unbroken one does: `make chaos`."""

import argparse
import collections
import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

CONFIG = pathlib.Path(__file__).with_name("small_dpo.py")
STRIDE = 12  # The most updates in a launch, so that the run lasts for all the kills.


def logged(workdir):
    """The whole lines of metrics.jsonl, without the timings."""
    file = workdir / "metrics.jsonl"
    rows = map(json.loads, file.read_text().split("\n")[:-1]) if file.exists() else []
    return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]


def has_changed(workdir, pattern, since):
    try:
        return any(path.stat().st_mtime > since for path in workdir.glob(pattern))
    except OSError:  # It was renamed just now.
        return False


def is_evaluating(workdir, since):
    last = logged(workdir)[-1:] if has_changed(workdir, "metrics.jsonl", since) else []
    return any(row["split"] == "train" and row["step"] % 6 == 0 for row in last)


# How to tell that a launch has reached a phase, and the most seconds to wait after that.
PHASES = {
    "starting": (lambda workdir, since, output: True, 3.0),
    "reference scoring": (lambda workdir, since, output: "Scoring" in output.read_text(), 0.05),
    "training": (lambda workdir, since, output: "\nstep " in output.read_text(), 0.1),
    "saving": (lambda workdir, since, output: has_changed(workdir, "checkpoints/*tmp*", since), 0.06),
    "evaluating": (lambda workdir, since, output: is_evaluating(workdir, since), 0.03),
    "exporting": (lambda workdir, since, output: has_changed(workdir, ".export.*-draft", since), 0.004),
}


def launch(workdir, overrides, phase=None):
    """Runs to the end, or until it is killed in `phase`. Says whether it was killed."""
    command = [sys.executable, "-m", "trainer.main", f"--cfg={CONFIG}", f"--cfg.workdir={workdir}"]
    output, since = workdir.with_suffix(".log"), time.time()
    with output.open("w") as file:
        options = {"stdout": file, "stderr": file, "env": os.environ | {"PYTHONUNBUFFERED": "1"}}
        process = subprocess.Popen([*command, *overrides], **options)
        if phase:
            has_begun, longest_wait = PHASES[phase]
            while process.poll() is None and not has_begun(workdir, since, output):
                time.sleep(0.002)
            time.sleep(random.uniform(0, longest_wait))
            process.kill()
        if process.wait() > 0 or (process.returncode and not phase):
            sys.exit(f"A launch failed:\n{output.read_text()}")
    return process.returncode != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    random.seed(flags.seed)
    each, steps = max(1, flags.kills // 10), 2 * STRIDE * flags.kills
    others = ["saving", "evaluating", "training", "saving", "starting"]
    phases = [*["reference scoring"] * each, *(others * flags.kills)[: flags.kills - 2 * each]]
    short = [f"--cfg.num_train_steps={steps}", f"--cfg.stop_after_steps={STRIDE}"]
    # A run exports when it ends, so for those kills it is made a little longer each time.
    attempts = [(phase, short) for phase in phases]
    attempts += [("exporting", [f"--cfg.num_train_steps={steps - STRIDE * n}"]) for n in reversed(range(each))]
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = pathlib.Path(folder, "unbroken"), pathlib.Path(folder, "broken")
        launch(unbroken, [f"--cfg.num_train_steps={steps}"])
        kills = collections.Counter()
        for phase, overrides in attempts:
            while not launch(broken, overrides, phase):
                phase = "starting"  # It ended before the kill, which must still happen.
            kills[phase] += 1
        launch(broken, [f"--cfg.num_train_steps={steps}"])
        print(f"{kills.total()} kills: " + ", ".join(f"{count} while {phase}" for phase, count in kills.items()))
        if len({(run / "export" / "model.safetensors").read_bytes() for run in (unbroken, broken)}) > 1:
            sys.exit("The weights differ from those of an unbroken run.")
        if logged(broken) != logged(unbroken):
            sys.exit("metrics.jsonl differs from that of an unbroken run.")
        print(f"The weights and all {len(logged(broken))} lines of metrics.jsonl are those of an unbroken run.")


if __name__ == "__main__":
    main()
