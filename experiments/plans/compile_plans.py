"""Compiles `dpo_8b` for chips that are not here, and prints the table of docs/benchmarks.md: `make plans`."""

import argparse
import json
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import transformers
from PIL import Image

from trainer.planning import chips, program

HERE = pathlib.Path(__file__).resolve().parent
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The plans have only a config.json.
LONG = ["train_ds.path={long}", "train_ds.max_length=131072", "train_ds.batch_size=8", "sharding.fsdp=8"]
QLORA = ["model.lora_rank=16", "model.quantize=nf4", "model.remat=True", "train_ds.microbatch_tokens=2048"]


def one_row(tokens):
    return ["model.lora_rank=32", "model.quantize=nf4", "train_ds.batch_size=1", f"train_ds.max_length={tokens}"]


# For each: the model, the chip, how many, and the fields to set.
PLANS = {
    "v5p": ("8b", "v5p", 8, ["sharding.fsdp=8"]),
    "h100": ("8b", "h100", 8, []),
    "lora": ("8b", "h100", 1, ["model.lora_rank=16"]),
    "qlora": ("8b", "l4", 1, QLORA),
    "qlora-8gb": ("8b", "l4", 1, [QLORA[0], QLORA[1], QLORA[3]]),
    "qlora-65k": ("8b", "l4", 1, one_row(65_536)),
    "qlora-98k": ("8b", "l4", 1, one_row(98_304)),
    "t4": ("3b", "t4", 1, ["model.lora_rank=16", "precision=None", "train_ds.microbatch_tokens=None"]),
    "mixtral": ("mixtral", "h100", 16, ["sharding.fsdp=16", "train_ds.batch_size=256"]),
    "gemma4": ("gemma4", "h100", 8, []),
    "gemma4-nf4": ("gemma4", "l4", 1, QLORA),
    "qwen3_5": ("qwen3_5", "h100", 8, []),
    "qwen3_vl-nf4": ("qwen3_vl", "l4", 1, QLORA[:2]),
    "gpt-oss": ("gpt-oss-20b", "h100", 16, ["sharding.fsdp=16", "train_ds.batch_size=256"]),
    "gpt-oss-lora": ("gpt-oss-20b", "h100", 1, ["model.lora_rank=16"]),
    "gpt-oss-nf4": ("gpt-oss-20b", "l4", 1, QLORA),
    "70b": ("70b", "h100", 64, ["train_ds.batch_size=1024"]),
    "long": ("8b", "h100", 8, LONG),
    "long-sp": ("8b", "h100", 32, [*LONG, "sharding.sp=4"]),
}


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def with_images(model, folder):
    """Writes a checkpoint with Qwen's tokens for images, and rows with a million pixels each. Returns their fields."""
    copy, tokenizer = shutil.copytree(model, folder / model.name), transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokens = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens.values())})
    tokenizer.save_pretrained(copy)
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    (copy / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | ids))
    with (folder / "images.jsonl").open("w") as rows:
        for number in range(16):
            Image.new("RGB", (1152, 896), number).save(folder / f"{number}.png")
            print(json.dumps({"image": f"{number}.png", "prompt": " the" * 100, "completion": " one" * 400}), file=rows)
    data = [f"train_ds.path={folder / 'images.jsonl'}", "train_ds.tokenizer=None", "train_ds.use_chat_template=False"]
    return [f"model.pretrained={copy}", *data]


def compile_plan(name, data, folder):
    model, chip, count, fields = PLANS[name]
    long = folder / "long.jsonl"
    long.write_text(
        json.dumps({"prompt": " the" * 125_500, "chosen": " one" * 2_700, "rejected": " two" * 2_700}) + "\n"
    )
    fields = [f"model.pretrained={HERE / model}", f"train_ds.tokenizer={TOKENIZER}", f"train_ds.path={data}", *fields]
    flags = [f"--cfg.{field.replace('{long}', str(long))}" for field in [*fields, "eval_ds=None"]]
    flags += ["--cfg=dpo_8b", f"--devices={count}", f"--chip={chip}"]
    if model == "qwen3_vl":
        flags += [f"--cfg.{field}" for field in with_images(HERE / model, folder)]
        flags[flags.index("--cfg=dpo_8b")] = "--cfg=vlm_sft"
    if name in ("qlora-65k", "qlora-98k"):  # The row is cut to `max_length`.
        long.write_text(json.dumps({"prompt": " the" * 100, "completion": " one" * 100_000}) + "\n")
        flags[flags.index("--cfg=dpo_8b")] = "--cfg=sft"
        flags.append(f"--cfg.train_ds.path={long}")
    if name == "qlora-8gb":
        flags.append("--device_gb=8.59")
    output = output_of("-m", "trainer.main", *flags, "--check", "--no_search", f"--save_hlo={folder / name}.hlo")
    if isinstance(chips.named(chip), chips.Tpu):
        output += output_of(HERE / "tpu_time.py", *flags, f"--hlo={folder / name}.hlo")
    report = output[re.search(r"^[\d,]+ parameters", output, re.MULTILINE).start() :]
    print(f"{name}: {report}", flush=True)
    return report, program.read((folder / f"{name}.hlo").read_text())


def forward_layer_bytes(operations):
    """The whole arrays that are gathered or summed in one trip of the first loop over layers."""
    loops = (op.body for op, _ in program.walk(operations) if op.trips)
    layer = next((body for body in loops if any(each.is_kernel for each in body)), ())  # A T4 has no kernels.
    return sum(collective.whole_bytes for operation in layer for collective in operation.collectives)


def row(name, report, operations):
    def found(pattern):
        return match[1] if (match := re.search(pattern, report)) else ""

    cells = [name, found(r" on (\d+ × .*)"), found(r"attention; (?:.*product; )?(.*)")]
    cells += [f"{float(found(rf'{label} +([0-9.]+)') or 'nan'):.1f}" for label in ("total", "while exporting")]
    cells += [f"{forward_layer_bytes(operations) / 1e9:.2f}", str(program.run_time_loops_in_layers(operations))]
    return f"| {' | '.join([*cells, found(r'share of peak: (.*? on this data)')])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=HERE.parents[2] / "shared" / "data" / "ultrafeedback" / "train.jsonl")
    parser.add_argument("--plans", default=",".join(PLANS))
    parser.add_argument("--keep", type=pathlib.Path, help="a folder for the compiled programs")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        folder = flags.keep or pathlib.Path(folder)
        rows = [row(name, *compile_plan(name, flags.data, folder)) for name in flags.plans.split(",")]
    print(
        "| Plan | Devices | Layers | GB | GB in export | GB a layer moves, forward | Run-time loops | Share of peak |"
    )
    print("\n".join(["|---" * 8 + "|", *rows]))


if __name__ == "__main__":
    main()
