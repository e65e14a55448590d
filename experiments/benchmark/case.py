"""Runs either trainer on a data set's first rows, each time in a new process, and keeps the results."""

import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

from examples import AGENT_PROMPTS, EPISODE_TOKENS, NEW_TOKENS, TILE, VLM, VQA_CASES, write_examples

HERE = pathlib.Path(__file__).resolve().parent
RATE, GROUP = 5e-6, 8
# The other cases are DPO.
TASKS = {"dolly": "sft", "banking77": "sft", "gsm8k": "sft", "grpo": "grpo", "agent": "grpo"}
TASKS |= {"vqa_sft": "sft", "vqa_grpo": "grpo"}
BATCHES = {"banking77": 32, "system": 16, "agent": AGENT_PROMPTS * GROUP}
MAX_LENGTHS = {"long": 4096, "banking77": 1024, "system": 1024, "gsm8k": 1024, "agent": 1024}
# What our launcher gives itself. TRL gets it too, except at its defaults.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# torch.compile then compiles one layer and not all thirty.
BY_LAYER = {"ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "true", "ACCELERATE_DYNAMO_USE_DYNAMIC": "true"}


@dataclasses.dataclass
class Case:
    """One data set, and the runs made on it so far by their description."""

    name: str
    model: str
    data: pathlib.Path
    trl_python: str
    rows: pathlib.Path
    updates: int
    batch: int = 0
    """The rows in an update. By default it is the usual number for the case."""
    saves: bool = True
    """Whether a run ends with a checkpoint and an export."""
    runs: dict = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self):
        self.task, self.max_length = TASKS.get(self.name, "dpo"), MAX_LENGTHS.get(self.name, 512)
        self.method = "agent" if self.name == "agent" else self.task
        if self.name in VQA_CASES:
            self.method, self.model = f"vlm_{self.task}", VLM
        self.batch = self.batch or BATCHES.get(self.name, 8)
        self.new_tokens = EPISODE_TOKENS if self.name == "agent" else NEW_TOKENS
        count = self.updates * self.batch // (GROUP if self.task == "grpo" else 1)  # GRPO's rows are completions.
        self.tokens = write_examples(self.name, self.data, self.model, count, self.max_length, self.rows)

    def ours(self, precision):
        fields = {"model.pretrained": self.model, "precision": precision, "schedules.learning_rate": RATE}
        fields |= {"train_ds.path": self.rows, "train_ds.shuffle": False, "train_ds.max_length": self.max_length}
        fields |= {"train_ds.batch_size": self.batch, "eval_ds": None, "num_train_steps": self.updates}
        if self.task == "grpo":
            sampling = {"batch_size": self.batch // GROUP, "num_generations": GROUP, "max_new_tokens": self.new_tokens}
            fields |= {f"train_ds.{name}": value for name, value in sampling.items()}
        if self.name in VQA_CASES:
            fields |= {"train_ds.split_images": False, "train_ds.image_size": TILE}
        with tempfile.TemporaryDirectory() as folder:  # Our cache starts empty. torch keeps its own.
            fields |= {"workdir": f"{folder}/run"} if self.saves else {}
            command = [
                sys.executable,
                "run_ours.py",
                self.method,
                *(f"{path}={value}" for path, value in fields.items()),
            ]
            return self._run(f"ours, {precision}", command, HUGE_PAGES | {"TRAINER_CACHE": f"{folder}/cache"})

    def trl(self, changes, give_up_after=None):
        """With no changes, TRL's defaults. Returns the result, or None if a trial failed or was given up."""
        size = changes.get("per_device_train_batch_size", self.batch)
        # The first update compiles, so a compiled run needs a second one to be timed.
        epochs = 2 if changes.get("torch_compile") and self.updates == 1 else 1
        settings = {"learning_rate": RATE, "num_train_epochs": epochs, "max_length": self.max_length, **changes}
        settings |= {"save_strategy": "steps" if self.saves else "no"}
        if self.task == "grpo":
            del settings["max_length"]
            settings |= {"num_generations": GROUP, "max_completion_length": self.new_tokens, "shuffle_dataset": False}
        # A packed row holds several examples, so there an update is as many rows as a batch of examples fills.
        rows = round(self.tokens / self.updates / self.max_length) if changes.get("packing") else self.batch
        settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": max(1, rows // size)}
        command = [self.trl_python, "run_trl.py", self.method, self.model, self.rows, json.dumps(settings)]
        return self._run(describe(changes), command, HUGE_PAGES | BY_LAYER if changes else {}, give_up_after)

    def median(self, name, measure="seconds"):
        return statistics.median(run[measure] for run in self.runs[name])

    def _run(self, name, command, environment, give_up_after=None):
        (python, script, *arguments), result, start = command, self.rows.with_suffix(".result"), time.time()
        command, environment = [python, HERE / script, result, *arguments], os.environ | environment
        try:
            subprocess.run(command, env=environment, capture_output=True, check=True, timeout=give_up_after)
        except subprocess.TimeoutExpired:
            print(f"{self.name}: {name}: stopped after {give_up_after:.0f} s, as slower than the best", flush=True)
            return None
        except subprocess.CalledProcessError as error:
            if give_up_after is None:
                sys.exit(error.stderr.decode())
            print(f"{self.name}: {name}: failed: {error.stderr.decode().strip().splitlines()[-1:]}", flush=True)
            return None
        run = json.loads(result.read_text())
        run["process_seconds"] = run["ended"] - start
        self.runs.setdefault(name, []).append(run)
        figures = f"{run['seconds']:.1f} s of {run['process_seconds']:.0f}, {run['memory'] / 1e9:.2f} GB"
        print(f"{self.name}: {name}: {figures}", flush=True)
        return run


def describe(changes):
    words = {"per_device_train_batch_size": "microbatch", "gradient_checkpointing": "checkpointing"}
    listed = ", ".join(f"{words.get(name, name)}={value}" for name, value in changes.items())
    return f"TRL, {listed or 'defaults'}"
