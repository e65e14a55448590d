"""How the costs grow with length, data and depth. Usage: growth.py [MEASURE...]"""

import dataclasses
import gzip
import io
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from PIL import Image

import trainer
from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.layouts import packing
from trainer.data.sharing import Sharing
from trainer.errors import DataError
from trainer.tokens.layout import pair_layout

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BERT = "distilbert/distilbert-base-uncased"
GPT2 = "openai-community/gpt2"
DATA = pathlib.Path(__file__).resolve().parents[3] / "shared" / "data"


def launch(folder, *flags, until=None):
    """The seconds and the peak gigabytes of a launch, to its end or to the line that starts with `until`."""
    command = [sys.executable, "-m", "trainer.main", f"--cfg.workdir={folder / 'run'}", *flags]
    environment = os.environ | {"TRAINER_CACHE": str(folder / "cache"), "PYTHONUNBUFFERED": "1"}
    start, process = time.time(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    reached = any(until and line.startswith(until) for line in process.stdout)
    seconds = time.time() - start
    if reached:
        os.kill(process.pid, 9)
    _, status, usage = os.wait4(process.pid, 0)
    if status and not reached:
        sys.exit(f"{' '.join(command)} failed.")
    return f"{seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def length(folder):
    (folder / "long.jsonl").write_text(json.dumps({"text": " ".join(["one"] * 8191)}))
    flags = ["--cfg=lm", f"--cfg.model.pretrained={SMOLLM}", "--cfg.eval_ds=None"]
    flags += [f"--cfg.train_ds.path={folder / 'long.jsonl'}", "--cfg.train_ds.max_length=8192"]
    flags += ["--cfg.train_ds.batch_size=1", "--cfg.num_train_steps=1"]
    print("One example of 8,192 tokens, launch to export:", launch(folder, *flags))


def write_texts(folder, count, endings=("holds a short sentence.",)):
    texts = [f"Row {n} {endings[n % len(endings)]}" for n in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def prepare(folder):
    """From a file to cached examples, against the tokenizer alone on texts that are already in memory."""
    rows = map(json.loads, (DATA / "dolly/train.jsonl").read_text().splitlines())
    dolly, tokenizer = [" ".join(row.values()) for row in rows], Tokenizer.load(GPT2).hf
    for arguments in ((1_000_000,), (100_000, dolly)):
        texts, start = write_texts(folder, *arguments), time.time()
        batches = (texts[first : first + 1000] for first in range(0, len(texts), 1000))
        tokens = sum(len(ids) for batch in batches for ids in tokenizer(batch, verbose=False)["input_ids"])
        alone = time.time() - start
        print(f"{len(texts):,} rows of {tokens / len(texts):.0f} tokens: the tokenizer takes {alone:.0f} s")
        for workers in (0, os.cpu_count()):
            os.environ["TRAINER_CACHE"], start = str(folder / f"cache-{workers}"), time.time()
            trainer.data.Text(path=str(folder / "rows.jsonl"), tokenizer=GPT2, batch_size=8, num_workers=workers).load()
            seconds = time.time() - start
            print(f"  num_workers={workers}: {seconds:.0f} s, {seconds / alone:.1f} times as long", flush=True)


def data(folder):
    for count in (100_000, 1_000_000):
        write_texts(folder, count)
        flags = ["--cfg=lm", f"--cfg.train_ds.tokenizer={GPT2}", "--cfg.model.vocab_size=50257"]
        flags += [f"--cfg.train_ds.path={folder / 'rows.jsonl'}", "--fresh"]
        first, second = (launch(folder, *flags, until="step 1/") for _ in range(2))
        print(f"{count:,} rows, launch to the end of the first update: {first}; launched again: {second}")


def depth(folder):
    for layers in (8, 80):
        flags = ["--cfg=lm", f"--cfg.model.depth={layers}", "--cfg.model.width=32", "--fresh"]
        print(f"{layers} layers, launch to the end of the first update:", launch(folder, *flags, until="step 1/"))


def start(folder):
    """`report_start.py` prints a line as the first update is handed to the device."""
    config = pathlib.Path(__file__).with_name("report_start.py")
    launch(folder, f"--cfg={config}", "--cfg.stop_after_steps=1", until="started")
    for _ in range(3):
        print(
            "DPO, launch to the first update:",
            launch(folder, f"--cfg={config}", "--cfg.stop_after_steps=1", until="started"),
        )


def padding(folder):
    files = ["hh-rlhf-helpful/train.jsonl.gz", "ultrafeedback/train.jsonl", "dolly/train.jsonl"]
    for file, pipeline in zip(files, [trainer.data.Preference, trainer.data.Preference, trainer.data.SFT], strict=True):
        dataset = pipeline(path=str(DATA / file), tokenizer=SMOLLM, batch_size=8).dataset
        batches = [dataset.collator(1)(numbers) for numbers in dataset.updates()[: len(dataset) // 8]]
        share = 1 - sum(batch.tokens for batch in batches) / sum(batch.positions for batch in batches)
        print(f"Padding over an epoch of {file}: {share:.1%}")


def cpu_seconds(action, *args, **kwargs):
    start = time.process_time()
    action(*args, **kwargs)
    return time.process_time() - start


def cache_megabytes(folder):
    return sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file()) / 1e6


def pair_sizes():
    """Like UltraFeedback's pairs: about 550 tokens on average, and up to 2,048."""
    return np.random.RandomState(0).lognormal(6.1, 0.7, 20_000).clip(21, 2048).astype(int)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairsOfSize(trainer.data.TokenPipeline):
    def encode(self, record, tally):
        yield trainer.data.Example(tokens=pair_layout(*[[1] * (record.get("size") // 3)] * 3))


def widths(folder):
    for batch_size in (640, 6400):
        seconds = cpu_seconds(packing.fit, pair_sizes(), batch_size, 1024, 1)
        print(f"Choosing row widths for batches of {batch_size:,}: {seconds:.2f} CPU s")


def collate(folder):
    source = [{"size": size} for size in pair_sizes().tolist()]
    for shards in (26, 256):
        dataset = PairsOfSize(source=source, batch_size=8 * shards, microbatch_tokens=4096).dataset
        collator, updates = dataset.collator(shards), list(dataset.updates()[:9])
        seconds = statistics.median(cpu_seconds(collator, numbers) for numbers in updates)
        share = statistics.mean(1 - batch.tokens / batch.positions for batch in map(collator, updates))
        print(f"Collating {8 * shards:,} pairs for {shards} devices: {seconds:.3f} CPU s, {share:.1%} padding")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AfterSystemPrompts(trainer.data.TokenPipeline):
    """Each pair has one of eight system prompts of 500 tokens, and about 300 tokens of its own."""

    def encode(self, record, tally):
        random = np.random.RandomState(record.get("number"))
        question, *answers = (random.randint(0, 50, random.randint(20, 180)).tolist() for _ in range(3))
        yield trainer.data.Example(tokens=pair_layout([random.randint(8)] * 500 + question, *answers))


def trees(folder):
    source = [{"number": number} for number in range(20_000)]
    for shards in (26, 256):
        dataset = AfterSystemPrompts(source=source, batch_size=8 * shards, microbatch_tokens=4096).dataset
        dataset = dataclasses.replace(dataset, sharing=Sharing(obstacle=None))
        fitting, collator = cpu_seconds(dataset.collator, shards), dataset.collator(shards)
        updates = list(dataset.updates()[:9])
        seconds = statistics.median(cpu_seconds(collator, numbers) for numbers in updates)
        saving = statistics.mean(batch.tokens / batch.positions for batch in map(collator, updates))
        print(
            f"Trees of {8 * shards:,} pairs for {shards} devices: {seconds:.3f} CPU s, {saving:.2f} tokens a position"
        )
        print(f"Choosing their widths: {fitting:.2f} CPU s")


def labels(folder):
    Tokenizer.load(BERT)  # Not timed: it imports transformers.
    for count in (1000, 10_000):
        source = [{"text": f"Row {n}.", "labels": [f"tag {n}", f"tag {n // 2}"]} for n in range(count)]
        pipeline = trainer.data.Classification(source=source, tokenizer=BERT, batch_size=8)
        before, seconds = cache_megabytes(folder), cpu_seconds(pipeline.load)
        print(f"{count:,} rows with as many labels: {seconds:.1f} CPU s, {cache_megabytes(folder) - before:.1f} MB")


def images(folder):
    for count in (200, 2000):
        pixels = np.random.RandomState(count).randint(256, size=(count, 64, 64, 3), dtype=np.uint8)
        source = [{"image": Image.fromarray(each), "text": "Noise."} for each in pixels]
        for name in ("first", "second"):
            before = cache_megabytes(folder)
            seconds = cpu_seconds(trainer.data.VisionText(source=source, batch_size=8).load)
            print(f"{count:,} PIL images, {name} load: {seconds:.2f} CPU s, {cache_megabytes(folder) - before:.1f} MB")


def photos(folder):
    """SmolVLM's batches of photos of a million pixels, each a tile: the time to make one, and a launch's memory."""
    smooth = Image.fromarray(np.random.RandomState(0).randint(256, size=(112, 144, 3), dtype=np.uint8))
    smooth.resize((1152, 896)).save(contents := io.BytesIO(), "JPEG", quality=90)
    for count in (100, 2000):
        for number in range(count):  # A decoder ignores what follows the image.
            (folder / f"{number}.jpg").write_bytes(contents.getvalue() + str(number).encode())
        rows = [{"image": f"{number}.jpg", "prompt": "What is it?", "completion": "Noise."} for number in range(count)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["--cfg=vlm_sft", f"--cfg.train_ds.path={folder / 'rows.jsonl'}", "--cfg.train_ds.split_images=False"]
        print(f"{count:,} photos, launch to the first update:", launch(folder, *flags, "--fresh", until="step 1/"))
    data = trainer.data.VisionSFT(path=str(folder / "rows.jsonl"), processor=SMOLVLM, batch_size=8, split_images=False)
    next(batches := iter(data))
    start = time.time()
    for _ in range(10):
        next(batches)
    print(f"A batch of 8 takes {(time.time() - start) / 10:.2f} s.")


def cache(folder):
    os.environ["TRAINER_CACHE_GB"] = "0.01"
    for count in (20, 200):
        start = time.process_time()
        for number in range(count):
            PairsOfSize(source=[{"size": 50_000 + count + number}], batch_size=1).load()
        seconds = (time.process_time() - start) / count
        print(
            f"{count} data sets of 1 MB, limit 10 MB: {seconds:.3f} CPU s each, {cache_megabytes(folder):.1f} MB kept"
        )
    del os.environ["TRAINER_CACHE_GB"]


def refusal(folder):
    for megabytes in (200, 2000):
        member = gzip.compress(b"a" * 1_000_000)
        (folder / "line.jsonl.gz").write_bytes(gzip.compress(b'{"text": "') + member * megabytes)
        start = time.process_time()
        try:
            trainer.data.Text(path=str(folder / "line.jsonl.gz"), batch_size=1).load()
        except DataError as error:
            print(f"One line of {megabytes:,} MB, after {time.process_time() - start:.1f} CPU s: {error}")


if __name__ == "__main__":
    in_order = (
        start,
        padding,
        depth,
        length,
        prepare,
        data,
        widths,
        collate,
        trees,
        labels,
        images,
        photos,
        cache,
        refusal,
    )
    measures = {measure.__name__: measure for measure in in_order}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TRAINER_CACHE"] = str(pathlib.Path(scratch) / "cache")
            measures[name](pathlib.Path(scratch))
