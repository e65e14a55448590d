"""Writes the rows that both trainers are given: a data set's first ones that fit."""

import csv
import gzip
import itertools
import json
import pathlib
import random

import transformers

FILES = {
    "hh": "hh-rlhf-helpful/train-explicit.jsonl.gz",
    "ultrafeedback": "ultrafeedback/train.jsonl",
    "dolly": "dolly/train.jsonl",
    "long": "tiny-shakespeare/train.txt",
    "banking77": "banking77/train.csv",
    "system": "llms-from-scratch-preference/train.json",
    "gsm8k": "gsm8k/train.jsonl",
    "tau": "tau-airline/train.jsonl.gz",
    "grpo": "tiny-shakespeare/train.txt",
    "agent": "banking77/train.csv",
}
VQA_CASES = ("vqa_sft", "vqa_dpo", "vqa_grpo")
VLM, TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", 512
PROMPT_TOKENS, NEW_TOKENS = 96, 48
SYSTEM_TOKENS, WORKED_EXAMPLES = 500, 4
AGENT_PROMPTS, TURNS, TURN_TOKENS, EPISODE_TOKENS = 4, 4, 12, 192
# The model can't call tools, so both trainers read each of its turns as a call. Every episode then has all its turns.
EVERY_TURN_CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "look_up", "arguments": {"query": "{content}"}}},
        }
    },
}
TOOL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if loop.first and tools %}\nTools: {{ tools | tojson }}{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def look_up(query: str) -> str:
    """Finds a customer's booking.

    Args:
        query: What to look for.
    """
    return f"Booking {sum(query.encode()) % 900 + 100} is confirmed."


def arbitrary_reward(completion_ids, **columns):
    """It differs within a group, so that no completion can be skipped."""
    return [float(sum(ids) % 101) for ids in completion_ids]


def write_examples(case: str, data: pathlib.Path, model: str, count: int, max_length: int, target: pathlib.Path):
    """Returns the number of tokens in the rows, which packing needs. TRL doesn't pack images."""
    if case in VQA_CASES:
        rows = itertools.islice(_questions_on_images(case, data / "vqa-rad"), count)
        target.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return 0
    tokenizer, source = transformers.AutoTokenizer.from_pretrained(model), data / FILES[case]
    text, rows, tokens = _text_of(source), [], 0

    def length(sequence):
        written = sequence if isinstance(sequence, str) else tokenizer.apply_chat_template(sequence, tokenize=False)
        return len(tokenizer.encode(written, verbose=False))

    special = {
        "long": _long_pairs(text, tokenizer, max_length),
        "grpo": _passages(text, tokenizer),
        "banking77": _intents(text),
        "system": _pairs_under_a_policy(text, tokenizer, data),
        "agent": _requests_under_a_policy(text, tokenizer, data),
        "gsm8k": _after_worked_examples(text),
    }
    for row in special.get(case) or _rows(case, text):
        prompt, *completions = row.values()
        # Rows that fit are used whole, since the two trainers truncate differently.
        if all(length(prompt + completion) < max_length for completion in completions):
            rows.append(row)
            tokens += length(sum(completions, prompt) if isinstance(prompt, list) else "".join(row.values()))
        if len(rows) == count:
            target.write_text("".join(json.dumps(row) + "\n" for row in rows))
            return tokens
    raise SystemExit(f"{source} has fewer than {count} rows of under {max_length} tokens.")


def _text_of(file):
    return (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).decode()


def _said(role, text):
    return [{"role": role, "content": text}]


def _intents(text):
    """The file is sorted by label, and neighbors often start alike, so its rows are shuffled."""
    rows = list(csv.DictReader(text.splitlines(keepends=True)))
    labels = ", ".join(dict.fromkeys(row["category"] for row in rows))
    system = _said("system", f"Classify the customer's message. Answer with one of these intents: {labels}.")
    for row in random.Random(0).sample(rows, len(rows)):
        yield {"prompt": system + _said("user", row["text"]), "completion": _said("assistant", row["category"])}


def _questions_on_images(case, folder):
    """The questions on an image follow one another in the file, so the rows are shuffled, as they are in training."""
    rows = json.loads((folder / "train.json").read_text())
    rows = random.Random(0).sample(rows, len(rows))
    for number, row in enumerate(rows):
        right = str(row["answer"])
        wrong = next(answer for other in rows[number:] if (answer := str(other["answer"])).lower() != right.lower())
        # A short answer's length would vary too much to compare the two trainers' samples.
        question = row["question"] + " Describe the image in detail." * (case == "vqa_grpo")
        answers = {"vqa_sft": {"completion": right}, "vqa_dpo": {"chosen": right, "rejected": wrong}}.get(case, {})
        yield {
            "images": [str(folder.resolve() / "images" / row["image_name"])],
            "prompt": _said("user", question),
            **{name: _said("assistant", answer) for name, answer in answers.items()},
        }


def _policy(tokenizer, data):
    """A system message: the start of an airline's policy for its agents."""
    policy = json.loads(_text_of(data / FILES["tau"]).partition("\n")[0])["messages"][0]["content"]
    return _said("system", tokenizer.decode(tokenizer.encode(policy)[:SYSTEM_TOKENS]).strip())


def _requests_under_a_policy(text, tokenizer, data):
    system = _policy(tokenizer, data)
    for row in _intents(text):
        yield {"prompt": system + row["prompt"][1:]}


def _pairs_under_a_policy(text, tokenizer, data):
    system = _policy(tokenizer, data)
    for row in json.loads(text):
        prompt = system + _said("user", f"{row['instruction']} {row['input']}".strip())
        yield {"prompt": prompt, **{side: _said("assistant", row[side]) for side in ("chosen", "rejected")}}


def _after_worked_examples(text):
    rows = list(map(json.loads, filter(None, text.split("\n"))))
    worked = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:WORKED_EXAMPLES])
    for row in rows[WORKED_EXAMPLES:]:
        yield {"prompt": f"{worked}Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}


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
