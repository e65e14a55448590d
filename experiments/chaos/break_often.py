"""Breaks a run again and again, and checks that it ends as an unbroken one does: `make chaos`."""

import argparse
import collections
import errno
import itertools
import pathlib
import random
import re
import signal
import sys
import tempfile

from launches import EVALUATE_EVERY, FailingStorage, Signal, launch, logged, prepare

STRIDE = 8  # The most updates in a launch, so that the run lasts for all the faults.
MOST_CALLS = {False: 400, True: 250}  # About how often a launch reads, and writes.
FOR_GOOD = 10**9

# Of every 20 faults, 8 are kills, 2 are hang-ups, 5 are failing reads and 5 are failing writes.
KINDS = [
    *("reference scoring", "saving", "SIGHUP", "reads", "writes", "evaluating", "reads", "writes", "training", "reads"),
    *("writes", "saving", "SIGHUP", "reads", "writes", "starting", "reads", "writes", "saving", "exporting"),
]


def draw(kind):
    if kind == "SIGHUP":
        return Signal(signal.SIGHUP, random.choice(["starting", "training", "saving", "evaluating"]))
    if kind not in ("reads", "writes"):
        return Signal(signal.SIGKILL, kind)
    writes = kind == "writes"
    number = random.choice([errno.EIO, errno.ESTALE, *[errno.ENOSPC] * writes])
    return FailingStorage(number, writes, random.randrange(MOST_CALLS[writes]), random.choice([1, 2, 5, FOR_GOOD]))


def describe(fault, status):
    if isinstance(fault, Signal):
        return f"SIGKILL while {fault.phase}" if fault.number == signal.SIGKILL else "SIGHUP"
    outcome = "reported" if status else "outlasted"
    return f"{errno.errorcode[fault.number]} on {'writes' if fault.writes else 'reads'}, {outcome}"


def newest_step(workdir):
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def checked_launch(workdir, overrides, fault=None):
    """Like `launch`, and exits if the launch lost anything or ended in a way that its fault does not explain."""
    step = newest_step(workdir)
    rows = [row for row in logged(workdir) if row["step"] <= step] if step else []
    status, output, struck = launch(workdir, overrides, fault)
    statuses = [0, 1] if struck else [0]
    if isinstance(fault, Signal):
        statuses = [0, -fault.number, 128 + fault.number]  # A signal may come when the command has just returned.
    saved = re.search(r"Stopped at step (\d+) and saved", output)
    problems = {
        f"exited with {status}": status not in statuses,
        "showed a traceback": "Traceback" in output,
        "took something for damaged": "damaged" in output or any(workdir.parent.rglob("*.damaged-*")),
        "lost a checkpoint": newest_step(workdir) < (int(saved[1]) if saved else step),
        "lost lines of metrics.jsonl": logged(workdir)[: len(rows)] != rows,
    }
    for problem in filter(problems.get, problems):
        sys.exit(f"After {fault}, a launch {problem}:\n{output}")
    return status, struck


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    random.seed(flags.seed)
    # Reference scores are computed in the first launches, and an export only at the end.
    order = {"reference scoring": -1, "exporting": 1}
    kinds = sorted(itertools.islice(itertools.cycle(KINDS), flags.faults), key=lambda kind: order.get(kind, 0))
    steps, tally = EVALUATE_EVERY * (flags.faults + 5), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        prepare(pathlib.Path(folder))
        unbroken, broken = (pathlib.Path(folder, "storage", name) for name in ("unbroken", "broken"))
        whole = [f"--cfg.num_train_steps={steps}", "--cfg.checkpointer.save_interval_steps=500"]
        checked_launch(unbroken, whole)
        for done, kind in enumerate(kinds, 1):
            overrides = [f"--cfg.num_train_steps={steps}", f"--cfg.stop_after_steps={STRIDE}"]
            if kind == "exporting":
                # A run exports when it ends, so for these kills it is made longer each time. It also evaluates when it
                # ends, so it must end where the unbroken run evaluated.
                overrides = [*whole, f"--cfg.num_train_steps={steps - EVALUATE_EVERY * (len(kinds) - done)}"]
            while not (result := checked_launch(broken, overrides, fault := draw(kind)))[1]:
                kind = kind if kind in ("SIGHUP", "reads", "writes") else "starting"  # It ended first, so draw again.
            tally[describe(fault, result[0])] += 1
            print(f"{done}: {describe(fault, result[0])}, at step {newest_step(broken)}", file=sys.stderr)
        checked_launch(broken, whole)
        print(f"{tally.total()} faults:", *(f"{count:4} × {what}" for what, count in sorted(tally.items())), sep="\n")
        if len({(run / "export" / "model.safetensors").read_bytes() for run in (unbroken, broken)}) > 1:
            sys.exit("The weights differ from those of an unbroken run.")
        for row, expected in itertools.zip_longest(logged(broken), logged(unbroken)):
            if row != expected:
                sys.exit(f"metrics.jsonl has\n{row}\nwhere that of an unbroken run has\n{expected}")
        print(f"The weights and all {len(logged(broken))} lines of metrics.jsonl are those of an unbroken run.")


if __name__ == "__main__":
    main()
