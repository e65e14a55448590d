"""The first thing to run on a GPU: `make gpu-check`. It downloads nothing, and ends within eight minutes.

It tries each kernel against the plain path, kills and resumes a run, and times DPO beside TRL. Each stage is a process
of its own, since JAX and torch both take the card's memory. With --tiny it runs on a CPU.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import types

from inputs import write_model, write_pairs

HERE = pathlib.Path(__file__).resolve().parent
SMALL = {"width": 256, "inner": 1024, "depth": 2, "heads": 4, "key_heads": 2, "vocabulary": 512}
TINY = {"width": 32, "inner": 64, "depth": 1, "heads": 2, "key_heads": 1, "vocabulary": 512}
LLAMA_1B = {"width": 2048, "inner": 8192, "depth": 16, "heads": 32, "key_heads": 8, "vocabulary": 128_256}
REAL_SIZES = types.SimpleNamespace(
    row=4096, resumed=SMALL, timed=LLAMA_1B, max_length=1024, batch=64, updates=10, trl_microbatches=(8, 4, 16)
)
TINY_SIZES = types.SimpleNamespace(
    row=128, resumed=TINY, timed=TINY, max_length=32, batch=2, updates=2, trl_microbatches=(2,)
)
RESUMED_STEPS = 200


class Check:
    def __init__(self, flags, folder):
        self.flags, self.folder, self.sizes = flags, folder, TINY_SIZES if flags.tiny else REAL_SIZES
        self.deadline = time.monotonic() + flags.seconds
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": first_gpu, "TRAINER_CACHE": str(folder / "cache")}
        self.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(self, *command, **options):
        options = {"capture_output": True, "check": True, "text": True, "env": self.environment} | options
        return subprocess.run(list(map(str, command)), timeout=max(1, self.deadline - time.monotonic()), **options)

    def kernels(self):
        self.run(sys.executable, HERE / "try_kernels.py", self.sizes.row, capture_output=False)
        return True

    def resume(self):
        """With `deterministic`, a killed run must end with the log and the weights of an unbroken one."""
        model = write_model(self.folder / "small", **self.sizes.resumed)
        fields = [f"model.pretrained={model}", f"train_ds.path={write_pairs(self.folder / 'few.jsonl', 16, 32)}"]
        fields += [f"num_train_steps={RESUMED_STEPS}", "checkpointer.save_interval_steps=50", "deterministic=True"]
        fields += ["eval_ds=None", "train_ds.batch_size=2", "schedules.learning_rate=1e-4"]
        command = [sys.executable, "-m", "trainer.main", "--cfg=dpo", *(f"--cfg.{field}" for field in fields)]
        unbroken, killed = self.folder / "unbroken", self.folder / "killed"
        self.run(*command, f"--cfg.workdir={unbroken}")
        with subprocess.Popen(
            [*command, f"--cfg.workdir={killed}"], env=self.environment, stdout=subprocess.DEVNULL
        ) as victim:
            while (
                not (killed / "checkpoints" / "50").exists()
                and victim.poll() is None
                and time.monotonic() < self.deadline
            ):
                time.sleep(0.005)
            victim.kill()
        uncached = self.environment | {"TRAINER_CACHE": str(self.folder / "other cache")}  # So it compiles anew.
        resumed = "Resuming at step" in self.run(*command, f"--cfg.workdir={killed}", env=uncached).stdout
        same = outcome(unbroken) == outcome(killed)
        ending = "bit for bit as" if same else "UNLIKE"
        print(f"A killed run {'resumed' if resumed else 'DID NOT RESUME'}, and ended {ending} an unbroken one.")
        return resumed and same

    def speed(self):
        sizes, result = self.sizes, self.folder / "result.json"
        model = write_model(self.folder / "timed", **sizes.timed)
        pairs = write_pairs(self.folder / "pairs.jsonl", sizes.batch * sizes.updates, sizes.max_length)
        fields = [f"model.pretrained={model}", f"train_ds.path={pairs}", f"train_ds.batch_size={sizes.batch}"]
        fields += [f"train_ds.max_length={sizes.max_length}", "train_ds.shuffle=False", "eval_ds=None"]
        fields += [f"num_train_steps={sizes.updates}", "schedules.learning_rate=5e-7"]
        log = self.run(sys.executable, HERE.parent / "benchmark" / "run_ours.py", result, "dpo", *fields).stdout
        print(*(line for line in log.splitlines() if "parameters" in line or "attention" in line), sep="\n")
        ours = json.loads(result.read_text())
        print(f"DPO, with its reference pass and without {ours['compile_seconds']:.0f} s of compilation:")

        def show(name, seconds, memory):
            share = f"{ours['flops'] / seconds / ours['peak_flops']:.0%} of peak, " if ours["peak_flops"] else ""
            print(
                f"  {name}: {ours['tokens'] / seconds:,.0f} tokens a second, {share}{memory / 1e9:.1f} GB", flush=True
            )

        show("ours", ours["seconds"], ours["memory"])
        times = []
        for microbatch, run in self.trl_runs(model, pairs, result):
            times.append(sizes.updates * run["warm_update_seconds"])
            show(f"TRL, {microbatch} pairs at a time, once warm", times[-1], run["memory"])
        if times:
            print(f"  ours is {min(times) / ours['seconds']:.2f} times as fast as TRL's best")
        print("  The targets on an H100 are 45% of peak and twice TRL's best.")
        return True

    def trl_runs(self, model, pairs, result):
        python = self.flags.trl_python
        if self.run(python, "-c", "import importlib.util as u; exit(not u.find_spec('trl'))", check=False).returncode:
            print(f"  TRL is not installed for {python}. Name another with --trl_python.")
            return
        for microbatch in self.sizes.trl_microbatches:
            settings = {"bf16": not self.flags.tiny, "gradient_checkpointing": False, "learning_rate": 5e-7}
            settings |= {"per_device_train_batch_size": microbatch, "max_length": self.sizes.max_length}
            settings |= {"gradient_accumulation_steps": self.sizes.batch // microbatch, "num_train_epochs": 1}
            try:
                self.run(
                    python, HERE.parent / "benchmark" / "run_trl.py", result, "dpo", model, pairs, json.dumps(settings)
                )
                yield microbatch, json.loads(result.read_text())
            except subprocess.SubprocessError as error:
                print(f"  TRL, {microbatch} pairs at a time: {reason(error, lines=1)}")


def outcome(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    log = [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]
    return log, (run / "export" / "model.safetensors").read_bytes()


def reason(error, lines):
    if isinstance(error, subprocess.TimeoutExpired):
        return "no time was left"
    return "\n".join((error.stderr or "see above").strip().splitlines()[-lines:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU can manage")
    parser.add_argument("--stages", default="kernels,resume,speed")
    parser.add_argument("--seconds", type=float, default=465, help="whatever has not ended by then is stopped")
    parser.add_argument("--trl_python", default=sys.executable, help="a Python that has TRL")
    flags, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        check = Check(flags, pathlib.Path(folder))
        backend = check.run(sys.executable, "-c", "import trainer, jax; print(jax.default_backend())", check=False)
        if backend.returncode or (backend.stdout.strip() == "cpu" and not flags.tiny):
            sys.exit(f"{backend.stderr}JAX finds no GPU here. To try this script on a CPU, pass --tiny.")
        for stage in flags.stages.split(","):
            try:
                failed += [] if getattr(check, stage)() else [stage]
            except subprocess.SubprocessError as error:
                print(f"{stage}: {reason(error, lines=25)}")
                failed.append(stage)
            sys.stdout.flush()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
