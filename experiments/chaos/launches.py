"""Launches of the small DPO run, each with one fault: a signal in some phase, or storage that fails."""

import ctypes
import dataclasses
import gc
import json
import multiprocessing
import os
import pathlib
import random
import subprocess
import sys
import time

CONFIG = pathlib.Path(__file__).with_name("small_dpo.py")
EVALUATE_EVERY = 6  # As in that config.
SECONDS_TO_CALL_IT_HUNG = 600

# Importing takes half of a launch, so each launch is forked from a process that has imported and done nothing else.
_FORKS = multiprocessing.get_context("forkserver")
_IMPORTS = [
    *("trainer.main", "trainer.train.trainer", "trainer.models", "trainer.cli.check", "tensorboardX", "jinja2.sandbox"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.byt5.tokenization_byt5"),
]


@dataclasses.dataclass(frozen=True)
class Signal:
    number: int
    phase: str


@dataclasses.dataclass(frozen=True)
class FailingStorage:
    """After `skip` reads or writes in the run's directory or the token cache, the next `count` give this error."""

    number: int
    writes: bool
    skip: int
    count: int


def prepare(folder):
    """Must come before the first launch. Faults strike under `folder/storage`."""
    library = folder / "failing_storage.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, CONFIG.with_name("failing_storage.c"), "-ldl"], check=True)
    os.environ |= {"LD_PRELOAD": str(library), "TRAINER_CACHE": str(folder / "storage/cache")}
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    os.environ |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "PYTHONUNBUFFERED": "1"}
    _FORKS.set_forkserver_preload(_IMPORTS)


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
    return any(row["split"] == "train" and row["step"] % EVALUATE_EVERY == 0 for row in last)


# How to tell that a launch has reached a phase, and the most seconds to wait after that.
PHASES = {
    "starting": (lambda workdir, since, output: "workdir" in output.read_text(), 2.0),
    "reference scoring": (lambda workdir, since, output: "Scoring" in output.read_text(), 0.05),
    "training": (lambda workdir, since, output: "\nstep " in output.read_text(), 0.1),
    "saving": (lambda workdir, since, output: has_changed(workdir, "checkpoints/*tmp*", since), 0.06),
    "evaluating": (lambda workdir, since, output: is_evaluating(workdir, since), 0.03),
    "exporting": (lambda workdir, since, output: has_changed(workdir, ".export.*-draft", since), 0.004),
}


def launch(workdir, overrides, fault=None):
    """Returns the exit status, the output, and whether the fault struck before the launch ended."""
    output, failures = (workdir.parents[1] / name for name in ("output", "failures"))
    output.write_text("")
    failures.write_text("")
    flags, since = [f"--cfg={CONFIG}", f"--cfg.workdir={workdir}", *overrides], time.time()
    process = _FORKS.Process(target=_train, args=(flags, fault, workdir.parent, output, failures), daemon=True)
    process.start()
    if isinstance(fault, Signal):
        has_begun, longest_wait = PHASES[fault.phase]
        while process.is_alive() and not has_begun(workdir, since, output):
            time.sleep(0.01)
        time.sleep(random.uniform(0, longest_wait))
        if process.is_alive():
            os.kill(process.pid, fault.number)
    process.join(SECONDS_TO_CALL_IT_HUNG)
    if process.is_alive():
        process.kill()
        sys.exit(f"A launch hung after {fault}:\n{output.read_text()}")
    struck = process.exitcode != 0 if isinstance(fault, Signal) else failures.stat().st_size > 0
    return process.exitcode, output.read_text(), struck


def _train(flags, fault, storage, output, failures):
    from trainer import main
    from trainer.system import files

    gc.freeze()  # The collector would otherwise walk, and so copy, all that was imported.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream.fileno())
    if isinstance(fault, FailingStorage):
        files.SECONDS_BEFORE_RETRIES = (0.01,) * len(files.SECONDS_BEFORE_RETRIES)  # Faults count calls, not time.
        ctypes.CDLL(None).arm(bytes(storage), *dataclasses.astuple(fault), os.open(failures, os.O_WRONLY))
    sys.exit(main.main(flags))
