"""Writes small tasks for lm-eval, with their data in local files."""

import pathlib

import yaml

from tests.toy import write_rows

COLORS = ["blue", "black"]


def write_task(folder, name, rows, *, solved=(), **config):
    """Returns the task's file. Its few-shot examples are drawn from `solved`."""
    (folder := pathlib.Path(folder)).mkdir(parents=True, exist_ok=True)
    splits = {"test": rows, "train": solved}
    files = {split: write_rows(folder / f"{name}-{split}.jsonl", rows) for split, rows in splits.items() if rows}
    data = {"data_files": files, "cache_dir": str(folder / ".cache")}
    source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(
        yaml.safe_dump(source | ({"fewshot_split": "train"} if solved else {}) | config)
    )
    return str(folder / f"{name}.yaml")


def metrics(*names, aggregation="mean"):
    return [{"metric": name, "aggregation": aggregation, "higher_is_better": True} for name in names]


def write_choices(folder, name, rows, **config):
    """Each row has a `question`, its `choices`, and the index of the `answer`."""
    fields = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    config = {"output_type": "multiple_choice", "metric_list": metrics("acc", "acc_norm")} | fields | config
    return write_task(folder, name, rows, **config)


def write_documents(folder, name, texts):
    rows = [{"text": text} for text in texts]
    fields = {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0}
    return write_task(folder, name, rows, output_type="loglikelihood_rolling", **fields)


def write_prompts(folder, name, rows, **config):
    """Each row has a `question` and the `answer` that is to be written."""
    fields = {"doc_to_text": "question", "doc_to_target": "answer", "metric_list": metrics("exact_match")}
    settings = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}
    return write_task(folder, name, rows, output_type="generate_until", **fields | settings | config)


def write_group(folder, name, members, **aggregation):
    config = {"group": name, "task": members, "aggregate_metric_list": [{"metric": "acc", **aggregation}]}
    (file := pathlib.Path(folder) / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return str(file)


def color_questions(numbers):
    """The answer to each is its own last word."""
    return [{"question": f"{n} is {COLORS[n % 2]}", "choices": COLORS, "answer": n % 2} for n in numbers]


def write_suite(folder):
    """A group of two multiple-choice tasks, a perplexity and a task that generates."""
    write_choices(folder, "low", color_questions(range(90, 96)), solved=color_questions(range(8)))
    write_choices(folder, "high", color_questions(range(96, 100)), solved=color_questions(range(8)))
    write_group(folder, "colors", ["low", "high"])
    write_documents(folder, "text", ["it is blue and it is black", "you and the user " * 12])
    rows = [{"question": f"{n} is {COLORS[n % 2]}", "answer": f" {COLORS[n % 2]}"} for n in range(90, 94)]
    write_prompts(folder, "write", rows, solved=rows[::-1], target_delimiter="")
    return str(folder)


def responses(run, name="harness"):
    """What the model gave for each request in the latest evaluation, by task."""
    by_task = {}
    for request in run.datasets.evals[name].examples:
        by_task.setdefault(request.task_name, []).append(request.resps)
    return by_task
