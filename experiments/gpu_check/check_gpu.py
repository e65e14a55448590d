"""The first thing to run on a GPU: `make gpu-check`. It downloads nothing, and ends within eight minutes.

Most of that time would go to the compiler, so there are two phases. In the first, small checks of the numbers run side
by side, and so does `--check` of each run that is to be timed, which leaves its step in the cache of programs. In the
second, each timing has the card and the host to itself. With --tiny it all runs on a CPU.
"""

import argparse
import dataclasses
import datetime
import os
import pathlib
import shutil
import signal
import sys
import tempfile
import time

import jobs
from stage import FAILED, MEASURED, SKIPPED, Stage

HERE = pathlib.Path(__file__).resolve().parent
_KERNELS, _NUMBERS, _OURS, _TRL = "try_kernels.py", "check_numbers.py", "time_ours.py", "time_trl.py"
_PRIME_RL = ("prime-sft", "prime-rl")

# The commands of each stage, with the most informative first.
SIDE_BY_SIDE = [
    ("kernels", _KERNELS, "attention"),
    ("dpo", _OURS, "plan"),
    ("trees", _NUMBERS, "gradients", "dense"),
    ("kernels", _KERNELS, "products"),
    ("experts", _NUMBERS, "gradients", "experts"),
    ("caps", _NUMBERS, "gradients", "caps"),
    ("offloading", _NUMBERS, "offloading"),
    ("sampler", _NUMBERS, "sampler", "experts"),
    ("resume", _NUMBERS, "resume"),
    ("sampler", _NUMBERS, "sampler", "caps"),
    *((name, _OURS, "plan") for name in ("sft", "grpo", *_PRIME_RL)),
    ("kernels", _KERNELS, "fallbacks"),
]
IN_TURN = [
    *((name, script, "timing") for name in ("dpo", "sft", "grpo") for script in (_OURS, _TRL)),
    *((name, _OURS, "timing") for name in _PRIME_RL),
    ("attention", _KERNELS, "timing"),
]
STAGES = list(dict.fromkeys(name for name, *_ in SIDE_BY_SIDE + IN_TURN))

_SECONDS, _SECONDS_ON_A_CPU = 470, 3600
# These are shares of --seconds. A process that hangs costs no more than its own.
_FOR_A_CHECK, _FOR_A_TIMING, _LAST_CHECK_STARTS = 0.36, 0.25, 0.45
_LEAST_BYTES_OF_A_LARGE_CARD = 35e9
_BYTES_FOR_A_CHECK = 4e9
_SHARING_THE_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Check:
    def __init__(self, flags, scratch):
        self._flags, self._jobs, self._shown, self._began = flags, [], 0, time.time()
        flags.results.parent.mkdir(parents=True, exist_ok=True)
        flags.results.touch()
        now = datetime.datetime.now().isoformat(timespec="milliseconds")
        self._card = Stage(name="card", size="tiny", scratch=scratch, results=str(flags.results), check_id=now)
        paths = [HERE.parents[1], HERE.parent / "benchmark", os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": "" if flags.tiny else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "TRAINER_CACHE": f"{scratch}/cache",
            # A kernel's code names its callers, so `--check` and a run would not share a program that has one.
            "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
            "JAX_TRACEBACK_FILTERING": "remove_frames",  # A traceback then ends with its error, and not with a note.
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if flags.tiny:
            self._environment["JAX_PLATFORMS"] = "cpu"

    def run(self):
        card = self._find_card()
        is_large = card["bytes"] >= _LEAST_BYTES_OF_A_LARGE_CARD
        size = "tiny" if self._flags.tiny else "large" if is_large else "small"
        at_once = self._flags.jobs or max(1, min(os.cpu_count(), int(card["bytes"] / _BYTES_FOR_A_CHECK)))
        self._card.record(MEASURED, f"the sizes are {size}, and the checks run {at_once} at a time")
        stages = {name: dataclasses.replace(self._card, name=name, size=size) for name in self._flags.stages}
        for name in _PRIME_RL:
            if size == "small" and name in stages:
                stages.pop(name).record(SKIPPED, "prime-rl's shapes need a card of 40 GB")
        checks = [self._job(stages[name], *rest, **_SHARING_THE_CARD) for name, *rest in SIDE_BY_SIDE if name in stages]
        timings = [self._job(stages[name], *rest) for name, *rest in IN_TURN if name in stages]
        for job in timings[: at_once - 1]:  # They import their libraries now, and then wait without using the card.
            job.start()
        self._run(checks, at_once, _FOR_A_CHECK, last_start=_LAST_CHECK_STARTS if timings else 1)
        self._run(timings, 1, _FOR_A_TIMING)

    def failed_stages(self):
        return list(dict.fromkeys(line["stage"] for line in self._card.findings() if line["verdict"] == FAILED))

    def kill(self):
        for job in self._jobs:
            job.kill()

    def _find_card(self):
        self._run([self._job(self._card, _KERNELS, "card")], 1, _FOR_A_TIMING)
        if (card := self._card.earlier("card")) is None:
            sys.exit(f"JAX did not start. What it printed is in {self._flags.results}.")
        if card["platform"] != "gpu" and not self._flags.tiny:
            sys.exit("JAX finds no GPU here. To try this script on a CPU, pass --tiny.")
        # Every process must plan for the memory that a run has when it is alone on the card.
        self._environment |= card["allocator"]
        return card

    def _job(self, stage, script, *arguments, **variables):
        python = self._flags.trl_python if script == _TRL else sys.executable
        title = " ".join([script, *arguments])
        self._jobs.append(jobs.Job(stage, title, [python, HERE / script, *arguments], self._environment | variables))
        return self._jobs[-1]

    def _run(self, queue, at_once, share_each, last_start=1):
        seconds = self._flags.seconds
        times = {"last_start": self._began + last_start * seconds, "deadline": self._began + seconds}
        jobs.run(queue, at_once=at_once, seconds_each=share_each * seconds, **times, meanwhile=self._show_news)

    def _show_news(self):
        for line in self._card.findings()[self._shown :]:
            self._shown += 1
            if line["verdict"] == FAILED or "log" not in line:
                print(f"{time.time() - self._began:3.0f} s  {line['verdict']:8}  {line['stage']}: {line['text']}")
        sys.stdout.flush()


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="run on the CPU, at sizes that it can manage")
    parser.add_argument("--stages", type=lambda text: text.split(","), default=STAGES, help=",".join(STAGES))
    parser.add_argument("--seconds", type=float, help="whatever has not ended by then is stopped")
    parser.add_argument("--jobs", type=int, help="how many checks run at once; by default as many as there is room for")
    parser.add_argument("--results", type=pathlib.Path, default="runs/gpu-check.jsonl", help="the file to add them to")
    parser.add_argument("--trl_python", default=sys.executable, help="a Python that has TRL")
    flags = parser.parse_args()
    if flags.seconds is None:
        flags.seconds = _SECONDS_ON_A_CPU if flags.tiny else _SECONDS
    if unknown := [name for name in flags.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}. The stages are {', '.join(STAGES)}.")
    if not flags.seconds > 0 or (flags.jobs is not None and flags.jobs < 1):
        parser.error("--seconds and --jobs must be above 0.")
    if not shutil.which(flags.trl_python):
        parser.error(f"--trl_python names no program: {flags.trl_python}")
    return flags


def main():
    flags = parse_flags()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(flags, scratch)
        try:
            check.run()
        except KeyboardInterrupt:
            sys.exit(f"Interrupted. The results so far are in {flags.results}.")
        finally:
            check.kill()
    print(f"The results, and what each process printed, are in {flags.results}.", flush=True)
    if failed := check.failed_stages():
        sys.exit(f"Failed. To try these again with all the time, pass --stages={','.join(failed)}")
    print("Nothing failed.")


if __name__ == "__main__":
    main()
