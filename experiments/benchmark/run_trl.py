"""One timed run of TRL, with our optimizer. Usage: run_trl.py RESULT.json TASK MODEL ROWS.jsonl SETTINGS_JSON"""

import copy
import json
import pathlib
import resource
import sys
import tempfile
import time

import datasets
import torch
import transformers
import trl
from PIL import Image


class Clock(transformers.TrainerCallback):
    """Logging reads the loss, so by then the update has finished on the device."""

    def __init__(self):
        self.ends = []

    def on_train_begin(self, *_, **__):
        self.began = time.time()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.ends.append(time.time())
            self.memory = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host_memory()


def host_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def with_frozen_encoder(name):
    """A vision-language model, and a processor that shows it each image as one tile."""
    from examples import TILE

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    return model, transformers.AutoProcessor.from_pretrained(
        name, do_image_splitting=False, size={"longest_edge": TILE}
    )


def train(task, model_name, rows, folder, **settings):
    """Trains on the rows in order, and returns the trainer and its clock."""
    on_gpu = torch.cuda.is_available()
    if task.startswith("vlm_"):
        model, tokenizer = with_frozen_encoder(model_name)
        task, rows = task.removeprefix("vlm_"), [row | {"images": list(map(Image.open, row["images"]))} for row in rows]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    models = {"model": model}
    if task == "agent":
        import examples

        tokenizer.chat_template, tokenizer.response_template = examples.TOOL_TEMPLATE, examples.EVERY_TURN_CALLS
        task, models["tools"] = "grpo", [examples.look_up]
        settings["max_tool_calling_iterations"] = examples.TURNS - 1
        settings["generation_kwargs"] = {"max_new_tokens": examples.TURN_TOKENS}
    if task == "dpo" and not settings.get("precompute_ref_log_probs"):
        models["ref_model"] = copy.deepcopy(model)
    if task == "grpo":
        from examples import arbitrary_reward

        models["reward_funcs"] = arbitrary_reward
    same_as_ours = {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "logging_steps": 1}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "output_dir": str(folder)}
    arguments = getattr(trl, f"{task.upper()}Config")(use_cpu=not on_gpu, **same_as_ours | quiet | settings)
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    clock = Clock()
    clock.constructed = time.time()  # The constructor makes the precomputed reference pass.
    trainer = getattr(trl, f"{task.upper()}Trainer")(
        **models, args=arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[clock]
    )
    trainer.train()
    return trainer, clock


def measure(task, model_name, rows_file, settings):
    rows = [json.loads(line) for line in pathlib.Path(rows_file).read_text().splitlines()]
    settings = settings | {"include_num_input_tokens_seen": settings.get("torch_compile", False)}
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = train(task, model_name, rows, folder, **settings)
        if trainer.args.save_strategy != "no":
            trainer.save_model(f"{folder}/export")
        ended = time.time()
    logs = [row for row in trainer.state.log_history if "loss" in row]
    warm, compile_seconds = clock.ends[-1] - clock.ends[0], 0.0
    if trainer.args.torch_compile:  # That is whatever the first update took beyond the pace of the others.
        first, every = (logs[at]["num_input_tokens_seen"] for at in (0, -1))
        compile_seconds = clock.ends[0] - clock.began - warm * first / (every - first)
    epoch_seconds = (clock.ends[-1] - clock.began - compile_seconds) / trainer.args.num_train_epochs
    return {
        "seconds": clock.began - clock.constructed + epoch_seconds,
        "compile_seconds": compile_seconds,
        "warm_update_seconds": warm / max(1, len(clock.ends) - 1),
        "ended": ended,
        "memory": clock.memory,
        "host_memory": host_memory(),
        "losses": [row["loss"] for row in logs],
        "grad_norms": [row["grad_norm"] for row in logs],
        "sampled_lengths": [row.get("completions/mean_length") for row in logs],
        "calls": [row.get("tools/call_frequency", 0) for row in logs],
    }


def main(result_file, task, model_name, rows_file, settings):
    pathlib.Path(result_file).write_text(json.dumps(measure(task, model_name, rows_file, json.loads(settings))))


if __name__ == "__main__":
    main(*sys.argv[1:])
