"""Finds and loads lm-eval's tasks, and computes their metrics from a model's responses."""

import collections
import contextlib
import logging
import math
import numbers
import pathlib
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.errors import ConfigError, DataError, UserError, suggest

if TYPE_CHECKING:
    from lm_eval.api.group import Group
    from lm_eval.api.task import Task
    from lm_eval.tasks import TaskManager

Results = dict[str, Any]
"""What lm-eval reports for a task or a group. A metric's key is its name and its filter's, as in `acc,none`."""


@contextlib.contextmanager
def lm_evals_globals() -> Iterator[None]:
    """Seeds the global generators as lm-eval does, since tasks draw from them. Afterwards all is as it was."""
    import datasets
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # Some metrics' libraries set up logging when they are first used.
        undo.callback(setattr, logging.root, "handlers", logging.root.handlers.copy())
        undo.callback(logging.root.setLevel, logging.root.level)
        undo.callback(setattr, datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", datasets.config.HF_UPDATE_DOWNLOAD_COUNTS)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would call a server even to read a local file.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


@contextlib.contextmanager
def explaining_failure(what: str) -> Iterator[None]:
    """A task is a program, and can raise anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise DataError(f"{what} raised {type(error).__name__}: {error}") from error


# Finding tasks.


def load_tasks(entries: Sequence[str], include_paths: Sequence[str]) -> tuple[dict[str, "Task"], dict[str, "Group"]]:
    """Returns the tasks and the groups that these names, patterns, files and folders stand for."""
    from lm_eval.tasks import TaskManager

    for folder in include_paths:
        if not _path(folder).is_dir():
            raise ConfigError(f"include_path: there is no folder {folder}.")
    files = {entry: found for entry in entries if (found := _task_files(entry))}
    folders = [_path(folder) for folder in (*include_paths, *files) if _path(folder).is_dir()]
    # A group's file only names its members, which are looked for beside it.
    folders += [_path(entry).parent for entry in files if _defines(_path(entry), "group")]
    include = list(dict.fromkeys(folders))

    # Reading the thousands of tasks that come with lm-eval takes seconds, so it is done only if one may be needed.
    manager = TaskManager(include_path=include, include_defaults=False)
    needed = {entry for entry in entries if entry not in files} | _members(manager, manager.all_groups)
    if not needed <= set(manager.all_tasks):
        manager = TaskManager(include_path=include)

    names = []
    for entry in entries:
        if entry not in files:
            names += _matching(manager, entry)
        elif _path(entry).is_dir() or _defines(_path(entry), "group"):
            names += _outermost(manager, files[entry])
        else:
            names.append(str(_path(entry)))
    for group in set(names) & set(manager.all_groups):  # lm-eval would take a mistyped member for a new, empty task.
        for member in _listed_by(manager.task_index[group].cfg):
            if isinstance(member, str):
                _matching(manager, member)
    with explaining_failure(f"loading {', '.join(entries)}"):
        loaded = manager.load(list(dict.fromkeys(names)))
    return loaded["tasks"], loaded["groups"]


def _path(entry: str) -> pathlib.Path:
    return pathlib.Path(entry).expanduser().resolve()


def _task_files(entry: str) -> list[pathlib.Path]:
    """The files that an entry stands for. A name has none, even if a folder of other things has that name too."""
    path = _path(entry)
    candidates = sorted(path.rglob("*.yaml")) if path.is_dir() else [path]
    files = [file for file in candidates if _defines(file, "task|group") and ".ipynb_checkpoints" not in file.parts]
    if not files and (entry.endswith((".yaml", ".yml")) or "/" in entry):
        problem = "holds no YAML with a `task` or a `group`" if path.exists() else "doesn't exist"
        raise ConfigError(f"tasks: {entry} {problem}.")
    return files


def _defines(file: pathlib.Path, key: str) -> bool:
    if file.suffix not in (".yaml", ".yml") or not file.is_file():
        return False
    return bool(
        re.search(rf"^[\"']?({key})[\"']?\s*:", file.read_text(encoding="utf-8", errors="replace"), re.MULTILINE)
    )


def _matching(manager: "TaskManager", pattern: str) -> list[str]:
    if not (names := manager.match_tasks([pattern])):
        raise ConfigError(f"tasks: lm-eval has no task or group {pattern!r}. {suggest(pattern, manager.all_tasks)}")
    return names


def _outermost(manager: "TaskManager", files: Sequence[pathlib.Path]) -> list[str]:
    """The names of what these files define, less the members of their groups, which come with the group."""
    by_file = {entry.yaml_path: name for name, entry in manager.task_index.items()}
    for file in files:
        if file not in by_file:  # lm-eval passes over it without a word.
            raise ConfigError(
                f"tasks: lm-eval can't read {file}, or another file has its task. Name it alone to see why."
            )
    names = [by_file[file] for file in files]
    members = _members(manager, names)
    for tag in members & set(manager.all_tags):
        members |= manager.task_index[tag].tags
    return [name for name in names if name not in members]


def _members(manager: "TaskManager", names: Collection[str]) -> set[str]:
    """The names that the groups among `names` list."""

    def listed(config: Mapping[str, Any]) -> Iterator[str]:
        for member in _listed_by(config):
            if isinstance(member, Mapping):
                yield member.get("group") or member.get("task", "")
                yield from listed(member)
            else:
                yield member

    return {member for name in names for member in listed(manager.task_index[name].cfg)}


def _listed_by(config: Mapping[str, Any]) -> list[str | Mapping[str, Any]]:
    """A group's members: names, or configs of their own. A task has none."""
    return config["task"] if isinstance(config.get("task"), list) else []


# Computing metrics.


def metrics_of(tasks: Mapping[str, "Task"], groups: Mapping[str, "Group"]) -> dict[str, float]:
    """Returns the values to log, once every request has its responses. Those of the groups come first."""
    results = {}
    for name, task in tasks.items():
        with explaining_failure(f"a metric or a filter of {name}"):
            results[name] = _results_of(task)
    results = {name: group.aggregate(results) for name, group in groups.items()} | results
    values = {}
    for name, result in results.items():
        for key, value in result.items():
            metric, is_metric, filter_name = key.partition(",")
            if is_metric and isinstance(value, numbers.Real):
                path = (name, metric) if filter_name == "none" else (name, filter_name, metric)
                values["/".join(("metrics", *path))] = float(value)
    return values


def _results_of(task: "Task") -> Results:
    """Only a mean gets a standard error. lm-eval finds the others by resampling, in forked processes."""
    from lm_eval.api.metrics import mean, mean_stderr

    task.apply_filters()
    documents = collections.defaultdict(list)
    for request in sorted(task.instances, key=lambda request: (request.doc_id, request.idx)):
        documents[request.doc_id].append(request)
    scores = collections.defaultdict(list)
    for filter_name in task.instances[0].filtered_resps:
        for requests in documents.values():
            responses = [request.filtered_resps[filter_name] for request in requests]
            for metric, score in task.process_results(requests[0].doc, responses).items():
                scores[metric, filter_name].append(score)
    results: Results = {"sample_len": max(map(len, scores.values()), default=0)}
    for (metric, filter_name), items in scores.items():
        aggregate = task.aggregation().get(metric, mean)
        try:
            results[f"{metric},{filter_name}"] = aggregate(items)
        except OverflowError:  # The perplexity of a poor model must not end its run.
            results[f"{metric},{filter_name}"] = math.inf
        if aggregate is mean and len(items) > 1:
            results[f"{metric}_stderr,{filter_name}"] = mean_stderr(items)
    return results
