"""Runs this trainer and TRL in turn on the same rows, and prints the table of docs/benchmarks.md: `make bench`."""

import argparse
import dataclasses
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from examples import NEW_TOKENS, write_examples

HERE = pathlib.Path(__file__).resolve().parent
BATCH, RATE = 8, 5e-6
# What our launcher gives itself. TRL gets it too, except at its defaults.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclasses.dataclass
class Case:
    """One data set, and the runs made on it so far by their description."""

    name: str
    flags: argparse.Namespace
    folder: pathlib.Path
    runs: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.task = {"dolly": "sft", "grpo": "grpo"}.get(self.name, "dpo")
        self.max_length = 4096 if self.name == "long" else 512
        self.rows = self.folder / "rows.jsonl"
        flags = self.flags
        count = flags.updates * (1 if self.task == "grpo" else BATCH)  # GRPO's update is one prompt's completions.
        write_examples(self.name, flags.data, flags.model, count, self.max_length, self.rows)

    def ours(self, precision):
        fields = {"model.pretrained": self.flags.model, "precision": precision, "schedules.learning_rate": RATE}
        fields |= {"train_ds.path": self.rows, "train_ds.shuffle": False, "train_ds.max_length": self.max_length}
        fields |= {"eval_ds": None, "num_train_steps": self.flags.updates}
        if self.task == "grpo":
            sampling = {"batch_size": 1, "num_generations": BATCH, "max_new_tokens": NEW_TOKENS}
            fields |= {f"train_ds.{name}": value for name, value in sampling.items()}
        arguments = [self.task, *(f"{path}={value}" for path, value in fields.items())]
        shutil.rmtree(self.folder / "cache", ignore_errors=True)  # So that every run compiles.
        environment = HUGE_PAGES | {"TRAINER_CACHE": str(self.folder / "cache")}
        self._run(f"ours, {precision}", sys.executable, "run_ours.py", arguments, environment)

    def trl(self, changes, give_up_after=None):
        """With no changes, TRL's defaults. Says whether it finished."""
        size = changes.get("per_device_train_batch_size", BATCH)
        settings = {"learning_rate": RATE, "num_train_epochs": 1, "max_length": self.max_length, **changes}
        if self.task == "grpo":
            del settings["max_length"]
            settings |= {"num_generations": BATCH, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
        # A packed row holds several examples, so there an update is as many rows as BATCH examples fill.
        rows = max(1, round(self.tokens / self.flags.updates / self.max_length)) if changes.get("packing") else BATCH
        settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": max(1, rows // size)}
        arguments = [self.task, self.flags.model, self.rows, json.dumps(settings)]
        environment = HUGE_PAGES if changes else {}
        return self._run(describe(changes), self.flags.trl_python, "run_trl.py", arguments, environment, give_up_after)

    @property
    def tokens(self):
        return self.runs["ours, float32"][0]["tokens"]

    def median(self, name, measure="seconds"):
        return statistics.median(run[measure] for run in self.runs[name])

    def _run(self, name, python, script, arguments, environment, give_up_after=None):
        result, start = self.folder / "result.json", time.time()
        command = [python, HERE / script, result, *arguments]
        try:
            subprocess.run(
                command, env=os.environ | environment, capture_output=True, check=True, timeout=give_up_after
            )
        except subprocess.TimeoutExpired:
            print(f"{self.name}: {name}: stopped after {give_up_after:.0f} s, as slower than the best", flush=True)
            return False
        except subprocess.CalledProcessError as error:
            if give_up_after is None:
                sys.exit(error.stderr.decode())
            print(f"{self.name}: {name}: failed: {error.stderr.decode().strip().splitlines()[-1:]}", flush=True)
            return False
        run = json.loads(result.read_text())
        self.runs.setdefault(name, []).append(run | {"process_seconds": run["ended"] - start})
        print(f"{self.name}: {name}: {run['seconds']:.1f} s, {run['memory'] / 1e9:.1f} GB", flush=True)
        return True


def describe(changes):
    words = {"per_device_train_batch_size": "microbatch", "gradient_checkpointing": "checkpointing"}
    listed = ", ".join(f"{words.get(name, name)}={value}" for name, value in changes.items())
    return f"TRL, {listed or 'defaults'}"


def search_trl(case):
    """TRL's fastest settings: starting in float32, each change is kept if it helps."""
    best = {"bf16": False, "per_device_train_batch_size": 1, "gradient_checkpointing": False}
    if case.task == "grpo":  # Its rows are short and of one length, so larger microbatches add no padding.
        best["per_device_train_batch_size"] = BATCH // 2
    if case.flags.no_search:
        case.trl(best := best | {"bf16": True})
        return best
    case.trl(best)
    check = check_lengths if case.task == "grpo" else check_agreement
    check(case.runs["ours, float32"][0], case.runs[describe(best)][0])
    own = {"dpo": [{"precompute_ref_log_probs": True}], "sft": [{"packing": True}]}.get(case.task, [])
    larger = {"per_device_train_batch_size": 2 * best["per_device_train_batch_size"]}
    for change in ({"bf16": True}, *own, larger, {"gradient_checkpointing": True}):
        while case.trl(trial := best | change, give_up_after=1.05 * case.median(describe(best), "process_seconds") + 5):
            if case.median(describe(trial)) >= case.median(describe(best)):
                break
            best, size = trial, change.get("per_device_train_batch_size", BATCH)
            if size == BATCH:
                break
            change = {"per_device_train_batch_size": 2 * size}
    return best


def check_agreement(ours, theirs):
    gap = max(
        abs(a / b - 1) for name in ("losses", "grad_norms") for a, b in zip(ours[name], theirs[name], strict=True)
    )
    if not gap < 1e-3:
        sys.exit(f"The float32 runs disagree:\n{ours}\n{theirs}")
    print(f"In float32, losses and gradient norms agree within {gap:.0e}.", flush=True)


def check_lengths(ours, theirs):
    """The two trainers draw different samples, so only the amount of work can be compared."""
    mine, other = (statistics.mean(run["sampled_lengths"]) for run in (ours, theirs))
    print(f"A completion has {mine:.1f} tokens here and {other:.1f} in TRL.", flush=True)
    if not abs(mine / other - 1) < 0.1:
        sys.exit("These differ too much to compare the times. Use more --updates.")


def report(case, best):
    ours = case.runs["ours, float32"][0]
    work = ""
    if "tokens" in ours:
        work = f": {ours['tokens']:,} tokens, {1 - ours['tokens'] / ours['positions']:.1%} padding"
    rate = max(run["matmul_rate"] for name, runs in case.runs.items() if name.startswith("ours") for run in runs)
    print(f"\n{case.name}, {case.task.upper()}, on {ours['device']}{work}.")
    print(f"Float32 products reach {rate / 1e9:.0f} GFLOP/s.\n")
    print(
        "| | Seconds (range) | Against TRL's best | Peak GB | Compiling | Whole process | Useful share of that rate |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in [*(name for name in case.runs if name.startswith("ours")), best, describe({})]:
        if name in case.runs:
            seconds, times = case.median(name), [run["seconds"] for run in case.runs[name]]
            cells = [name, f"{seconds:.1f}" + (f" ({min(times):.1f} to {max(times):.1f})" if len(times) > 1 else "")]
            cells += [f"{case.median(best) / seconds:.2f}×", f"{case.median(name, 'memory') / 1e9:.1f}"]
            cells += [f"{case.median(name, 'compile_seconds'):.0f}" if name.startswith("ours") else ""]
            cells += [
                f"{case.median(name, 'process_seconds'):.0f}",
                f"{ours['flops'] / seconds / rate:.0%}" if work else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="a Python that has TRL")
    parser.add_argument("--data", type=pathlib.Path, default=HERE.parents[2] / "shared" / "data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--cases", default="hh,ultrafeedback,dolly,grpo" + (",long" if shutil.which("nvidia-smi") else "")
    )
    parser.add_argument("--with_defaults", default="hh", help="the cases on which TRL's defaults run too")
    parser.add_argument("--no_search", action="store_true", help="give TRL the settings that were its best on hh")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2)
    flags = parser.parse_args()
    for name in flags.cases.split(","):
        with tempfile.TemporaryDirectory() as folder:
            case = Case(name, flags, pathlib.Path(folder))
            case.ours("float32")
            case.ours("bfloat16")
            best = search_trl(case)
            if name in flags.with_defaults.split(","):
                case.trl({})
            for _ in range(flags.repeats - 1):
                case.ours("float32")
                case.trl(best)
                case.ours("bfloat16")
            report(case, describe(best))


if __name__ == "__main__":
    main()
