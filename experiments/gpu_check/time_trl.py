"""Times TRL on the model and the rows that this trainer was just timed on, at a few sizes of microbatch."""

import gc
import importlib.util
import statistics
import sys
import time

from sizes import GROUP
from stage import FAILED, MEASURED, SKIPPED, serve

if HAS_TRL := importlib.util.find_spec("trl") is not None:
    import run_trl
    import torch

_UPDATES = 3
_MOST_DIFFERENCE = 0.1
# After so much of its time, it starts no further trial. The timings after this one need theirs.
_SHARE_OF_TIME_FOR_STARTS = 0.2


def timing(stage):
    if not HAS_TRL:
        stage.record(SKIPPED, f"TRL is not installed for {sys.executable}. Name another Python with --trl_python")
        return
    if (ours := stage.earlier("ours")) is None:
        stage.record(SKIPPED, "TRL is not timed, since our run gave nothing to compare it with")
        return
    runs, last_start = [], time.time() + _SHARE_OF_TIME_FOR_STARTS * (stage.deadline - time.time())
    for microbatch in stage.sizes.trl_microbatches[stage.name]:
        if runs and time.time() > last_start:
            stage.record(SKIPPED, f"TRL, {microbatch} at a time: no time was left")
        elif run := _trial(stage, ours, microbatch):
            runs.append(run)
    if not runs:
        stage.record(FAILED, "TRL fits at none of its sizes")
        return
    check_same_work(stage, ours, runs[0])
    lead = min(run["warm_update_seconds"] for run in runs) / ours["warm_update_seconds"]
    stage.record(MEASURED, f"ours is {lead:.2f} times as fast as TRL's best here (the target is 2)", lead=lead)


def check_same_work(stage, ours, theirs):
    """The two trainers draw different samples, so for GRPO only the amount of work can be compared."""
    if stage.name == "grpo":
        title, (mine, other) = "completion's length", (statistics.mean(x["sampled_lengths"]) for x in (ours, theirs))
    else:
        title, (mine, other) = "first gradient's norm", (x["grad_norms"][0] for x in (ours, theirs))
    stage.expect(abs(mine / other - 1) < _MOST_DIFFERENCE, f"the {title} is {mine:.4g} here and {other:.4g} in TRL")


def _trial(stage, ours, microbatch):
    sizes, title = stage.sizes, f"TRL, {microbatch} at a time"
    settings = {"bf16": ours["precision"] == "bfloat16", "gradient_checkpointing": False, "max_steps": _UPDATES}
    settings |= {"per_device_train_batch_size": microbatch, "gradient_accumulation_steps": sizes.batch // microbatch}
    settings |= {"learning_rate": ours["rate"]}
    if stage.name == "grpo":
        settings |= {"num_generations": GROUP, "max_completion_length": sizes.new_tokens, "shuffle_dataset": False}
    else:
        settings |= {"max_length": sizes.max_length}
    gc.collect()  # The trial before may still hold its models.
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        run = run_trl.measure(stage.name, ours["model"], ours["rows"], settings)
    except torch.OutOfMemoryError:
        stage.record(SKIPPED, f"{title}: out of memory")
        return None
    stage.record(
        MEASURED, f"{title}: {run['warm_update_seconds']:.3f} s an update, {run['memory'] / 1e9:.1f} GB", trl=run
    )
    return run


if __name__ == "__main__":
    serve(timing)
