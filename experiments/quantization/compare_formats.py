"""What each value of `model.quantize` costs in held-out loss or in speed, with LoRA in `configs/sft.py`.

python experiments/quantization/compare_formats.py loss dolly/train.jsonl
python experiments/quantization/compare_formats.py speed dolly/train.jsonl
"""

import statistics
import sys
import tempfile
import time

import jax

from trainer import config

FORMATS, ROUNDS, PROMPTS, NEW_TOKENS = (None, "int8", "nf4"), 7, 8, 8
FIELDS = [
    *("model.lora_rank=16", "model.remat=True", "schedules.learning_rate.peak=5e-4", "num_train_steps=12"),
    *("train_ds.batch_size=4", "train_ds.max_length=128", "train_ds.microbatch_tokens=256"),
    *("eval_ds.max_examples=32", "evals.eval.at_start=True", "evals.eval.summaries={}"),
]


def build(format, path, *fields):
    fields = [*FIELDS, f"train_ds.path={path}", f"model.quantize={format}", *fields]
    return config.build(config.override(config.load("sft"), fields))


def loss(path):
    for format in FORMATS:
        with tempfile.TemporaryDirectory() as workdir:
            run = build(format, path, f"workdir={workdir}")
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(run.train()[0].all_params))
            before, after = (row["losses/total"] for row in run.history() if row["split"] == "eval")
        print(f"{format}: {size / 1e6:.0f} MB of weights; held-out loss {before:.3f}, then {after:.3f}", flush=True)


def timings(format, path):
    """Yields the CPU seconds of one update on two examples, and of one step of sampling, again and again."""
    run = build(format, path, "train_ds.batch_size=2")
    state, data = run.init_state(), run.datasets.train
    batch = run.trainstep.sharding.put_batch(data.collator(1)(data.numbers[:2]).arrays)
    sampler = run.model.sampler(max_new_tokens=NEW_TOKENS, end_ids=[])
    while True:
        start = time.process_time()
        state, _ = jax.block_until_ready(run.trainstep.step(state, batch))
        middle = time.process_time()
        sampler(state.all_params, [[100 + n] for n in range(PROMPTS)])
        yield middle - start, (time.process_time() - middle) / NEW_TOKENS


def speed(path):
    """The formats take turns, so that other work on the machine slows them alike. The first round compiles."""
    timers = {format: timings(format, path) for format in FORMATS}
    _, *rounds = ({format: next(timer) for format, timer in timers.items()} for _ in range(1 + ROUNDS))
    for index, name in enumerate(["an update", "a step of sampling"]):
        for format in FORMATS:
            seconds = statistics.median(each[format][index] for each in rounds)
            ratios = [each[format][index] / each[None][index] for each in rounds]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name}, {format}: {seconds:.3f} CPU-s, or {spread} times as long as unquantized")


if __name__ == "__main__":
    {"loss": loss, "speed": speed}[sys.argv[1]](sys.argv[2])
