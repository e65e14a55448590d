"""Writes the rows that both trainers are given: a data set's first ones that fit, as plain strings."""

import gzip
import json
import pathlib

import transformers

FILES = {
    "hh": "hh-rlhf-helpful/train-explicit.jsonl.gz",
    "ultrafeedback": "ultrafeedback/train.jsonl",
    "dolly": "dolly/train.jsonl",
    "long": "tiny-shakespeare/train.txt",
    "grpo": "tiny-shakespeare/train.txt",
}
PROMPT_TOKENS, NEW_TOKENS = 96, 48


def arbitrary_reward(completion_ids, **columns):
    """It differs within a group, so that no completion can be skipped."""
    return [float(sum(ids) % 101) for ids in completion_ids]


def write_examples(case: str, data: pathlib.Path, model: str, count: int, max_length: int, target: pathlib.Path):
    """Returns the number of tokens in the rows."""
    tokenizer, source = transformers.AutoTokenizer.from_pretrained(model), data / FILES[case]
    text = (gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()).decode()
    rows = []
    special = {"long": _long_pairs(text, tokenizer, max_length), "grpo": _passages(text, tokenizer)}
    for row in special.get(case) or _rows(case, text):
        prompt, *completions = row.values()
        # Rows that fit are used whole, since the two trainers truncate differently.
        if all(len(tokenizer.encode(prompt + completion, verbose=False)) < max_length for completion in completions):
            rows.append(row)
        if len(rows) == count:
            target.write_text("".join(json.dumps(row) + "\n" for row in rows))
            return sum(len(tokenizer.encode("".join(row.values()), verbose=False)) for row in rows)
    raise SystemExit(f"{source} has fewer than {count} rows of under {max_length} tokens.")


def _rows(case, text):
    for row in map(json.loads, filter(None, text.split("\n"))):
        if case == "dolly":
            prompt = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
            yield {"prompt": f"{prompt}\n\nAnswer:", "completion": f" {row['response']}"}
        else:
            prompt = f"{row['prompt']}\n\nAssistant:"
            yield {"prompt": prompt, "chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"}


def _passages(text, tokenizer):
    """Prompts to continue. A model seldom ends such a text, so both trainers sample about as many tokens."""
    ids = tokenizer.encode(text[:100_000], verbose=False)
    for start in range(0, len(ids), PROMPT_TOKENS):
        yield {"prompt": tokenizer.decode(ids[start : start + PROMPT_TOKENS]).strip()}


def _long_pairs(text, tokenizer, max_length):
    """A passage, what follows it, and what follows that: half of each sequence is the prompt."""
    ids, half = tokenizer.encode(text, verbose=False), max_length // 2 - 8
    for start in range(0, len(ids) - 3 * half, half):
        prompt, chosen, rejected = (tokenizer.decode(ids[start + n * half :][:half]).strip() for n in range(3))
        yield {"prompt": f"{prompt}:", "chosen": f" {chosen}", "rejected": f" {rejected}"}
