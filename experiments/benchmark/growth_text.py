"""How tokenizing grows with one long line and with one long chat. Usage: growth_text.py [MEASURE...]"""

import concurrent.futures
import json
import multiprocessing
import os
import pathlib
import random
import resource
import sys
import tempfile
import time

import trainer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "river", "carried", "seven", "small", "boats", "past", "a", "quiet", "harbour,", "and", "on."]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _load(cls, path, fields):
    os.environ["TRAINER_CACHE"] = str(path.parent / "cache")
    pipeline = cls(path=str(path), tokenizer=SMOLLM, batch_size=1, **fields)
    pipeline.loaded_tokenizer.render([{"role": "user", "content": pipeline.loaded_tokenizer.fingerprint}])
    before, start = peak_megabytes(), time.process_time()
    tokens = pipeline.dataset.tokens
    seconds, peak = time.process_time() - start, peak_megabytes()
    return f"{tokens:,} tokens, {seconds:.2f} CPU s, peak {peak:.0f} MB ({peak - before:.0f} MB above the start)"


def load(cls, path, **fields):
    """The cost of tokenizing a file, in a new process that has already loaded the tokenizer."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_load, cls, path, fields).result()


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def long_line(folder):
    for megabytes in (1, 10):
        rng, path = random.Random(0), folder / "line.txt"
        with path.open("w") as file:
            while file.tell() < megabytes * 1e6:
                file.write(sentence(rng, 1000) + " ")
        print(f"{megabytes} MB with no line end:", load(trainer.data.Text, path))


def long_chat(folder):
    for exchanges in (50, 500):
        rng, path = random.Random(0), folder / "chat.jsonl"
        messages = [{"role": role, "content": sentence(rng, 20)} for role in ("user", "assistant") * exchanges]
        path.write_text(json.dumps({"messages": messages}))
        print(f"One chat of {exchanges} exchanges:", load(trainer.data.SFT, path, max_length=100_000))


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (long_line, long_chat)}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](pathlib.Path(scratch))
