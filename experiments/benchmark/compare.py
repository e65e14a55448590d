"""Runs this trainer and TRL in turn on the same rows, and prints the tables of docs/benchmarks.md: `make bench`."""

import argparse
import dataclasses
import json
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile

from case import HERE, Case, describe
from examples import FILES, VQA_CASES

MICROBATCH = "per_device_train_batch_size"
SECONDS_TO_COMPILE = 600


def search_trl(case):
    """TRL's fastest settings for each precision. bfloat16 is left out if it is much slower, as on most CPUs."""
    # GRPO's rows are short and of one length, so larger microbatches add no padding.
    start = {"bf16": False, MICROBATCH: case.batch // 2 if case.task == "grpo" else 1, "gradient_checkpointing": False}
    limit = 1.5 * case.trl(start)["process_seconds"]
    starts = {"float32": start}
    if case.trl(narrow := start | {"bf16": True}, give_up_after=limit):
        starts["bfloat16"] = narrow
    return {precision: improved(case, settings) for precision, settings in starts.items()}


def improved(case, best):
    """Tries one change after another, and keeps each one that helps."""
    own = {"dpo": [{"precompute_ref_log_probs": True}], "sft": [{"packing": True}]}.get(case.task, [])
    own = [] if case.name in VQA_CASES else own  # TRL has neither for images.
    changes = [*own, {MICROBATCH: 2 * best[MICROBATCH]}, {"gradient_checkpointing": True}, {"torch_compile": True}]
    while changes:
        trial = best | (change := changes.pop(0))
        limit = case.median(describe(best), "process_seconds") + 5 + SECONDS_TO_COMPILE * ("torch_compile" in change)
        if (run := case.trl(trial, give_up_after=limit)) and run["seconds"] < case.median(describe(best)):
            best = trial
            if change.get(MICROBATCH, case.batch) < case.batch:
                changes.insert(0, {MICROBATCH: 2 * best[MICROBATCH]})
    return best


def check_same_work(case, settings):
    """Stops unless the two trainers did the same thing in float32."""
    # Packing puts other examples into TRL's updates, so it is checked without.
    theirs = case.trl(settings | {"packing": False}) if settings.get("packing") else case.runs[describe(settings)][0]
    (check_lengths if case.task == "grpo" else check_agreement)(case.runs["ours, float32"][0], theirs)


def check_agreement(ours, theirs):
    gap = max(
        abs(a / b - 1) for name in ("losses", "grad_norms") for a, b in zip(ours[name], theirs[name], strict=True)
    )
    if not gap < 1e-3:
        sys.exit(f"The float32 runs disagree:\n{ours}\n{theirs}")
    print(f"In float32, losses and gradient norms agree within {gap:.0e}.", flush=True)


def check_lengths(ours, theirs):
    """The two trainers draw different samples, so only the amount of work can be compared."""
    for measure, unit in (("sampled_lengths", "sampled tokens"), ("calls", "tool calls")):
        mine, other = (statistics.mean(run[measure]) for run in (ours, theirs))
        print(f"A completion has {mine:.1f} {unit} here and {other:.1f} in TRL.", flush=True)
        if not abs(mine - other) <= 0.1 * other:
            sys.exit("These differ too much to compare the times. Use more --updates.")


def report(case):
    """Each ratio is to the best of TRL's rows for that measure. Memory is compared with its fastest row."""
    ours = case.runs["ours, float32"][0]
    work = ""
    if "tokens" in ours:
        padding = 1 - ours["computed"] / ours["positions"]
        work = f": {ours['tokens']:,} tokens, {ours['computed']:,} computed, {padding:.1%} padding"
    rate = max(run["matmul_rate"] for name, runs in case.runs.items() if name.startswith("ours") for run in runs)
    print(f"\n{case.name}, {case.task.upper()}, on {ours['device']}{work}.")
    print(f"Float32 products reach {rate / 1e9:.0f} GFLOP/s.\n")
    print("| | Seconds | Lead | Compiling | Whole process | Lead | Peak GB | Share | With saving | Useful work |")
    print("|---" * 10 + "|")
    theirs = [name for name in case.runs if name.startswith("TRL")]
    for name, runs in case.runs.items():
        cells = [name]
        for measure in ("seconds", "process_seconds"):
            times, median = [run[measure] for run in runs], case.median(name, measure)
            cells += [f"{median:.0f}" + (f" ({min(times):.0f} to {max(times):.0f})" if len(times) > 1 else "")]
            cells += [f"{min(case.median(other, measure) for other in theirs) / median:.2f}×"]
        cells.insert(3, f"{case.median(name, 'compile_seconds'):.0f}")
        memory, fastest = case.median(name, "memory"), case.median(min(theirs, key=case.median), "memory")
        cells += [f"{memory / 1e9:.2f}", f"{memory / fastest:.2f}×", f"{case.median(name, 'host_memory') / 1e9:.2f}"]
        cells += [f"{ours['flops'] / case.median(name) / rate:.0%}" if ours.get("flops") else ""]
        print(f"| {' | '.join(cells)} |", flush=True)


def compare(case, best, repeats, with_defaults):
    for repeat in range(repeats):
        for precision, settings in best.items():
            case.ours(precision)
            case.trl(settings)
            if settings.get("torch_compile") and not repeat:  # With its compilation counted, it may not be the best.
                case.trl(settings | {"torch_compile": False})
        if not repeat:
            check_same_work(case, best["float32"])
    if with_defaults:
        case.trl({})
    report(case)


def count_long_chats(flags):
    """TRL ships Qwen3's template, which rewrites a chat's earlier answers."""
    find = "import importlib.resources as r; print(r.files('trl') / 'chat_templates' / 'qwen3.jinja')"
    template = subprocess.check_output([flags.trl_python, "-c", find], text=True).strip()
    subprocess.run(
        [sys.executable, HERE / "long_chats.py", flags.data / FILES["tau"], flags.model, template], check=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="a Python that has TRL")
    parser.add_argument("--data", type=pathlib.Path, default=HERE.parents[2] / "shared" / "data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--cases",
        default="banking77,system,gsm8k,tau,hh,ultrafeedback,dolly,grpo,agent,vqa_sft,vqa_dpo,vqa_grpo"
        + (",long" if shutil.which("nvidia-smi") else ""),
    )
    parser.add_argument("--with_defaults", default="hh", help="the cases on which TRL's defaults run too")
    parser.add_argument("--updates", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3, help="with 0, it only searches")
    parser.add_argument("--search_batch", type=int, default=8, help="the rows of the one update that a trial makes")
    parser.add_argument("--searches", type=pathlib.Path, help="a file that keeps their results for the next time")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        searches = flags.searches or pathlib.Path(folder, "searches.json")
        best = json.loads(searches.read_text()) if searches.exists() else {}
        for name in flags.cases.split(","):
            if name == "tau":
                count_long_chats(flags)
                continue
            case = Case(name, flags.model, flags.data, flags.trl_python, pathlib.Path(folder, name), flags.updates)
            if name not in best:
                sample = {"rows": pathlib.Path(folder, "sample"), "updates": 1, "batch": flags.search_batch}
                best[name] = search_trl(dataclasses.replace(case, **sample, saves=False))
                searches.write_text(json.dumps(best))
            if flags.repeats:
                compare(case, best[name], flags.repeats, name in flags.with_defaults.split(","))


if __name__ == "__main__":
    main()
