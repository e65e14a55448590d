"""Lets a run go on without what the shipped configs gained after it began."""

import copy
from collections.abc import Mapping
from typing import Any

from trainer import config
from trainer.checkpoints.steps import steps_in
from trainer.errors import ConfigError
from trainer.runs.directory import RunDirectory

_FASTER_HEAD = {"$call": "trainer.optim.scale_head", "factor": 20}


def predates_faster_head(cfg: config.Node, saved_config: Mapping[str, Any] | None) -> bool:
    """Whether the optimizer of `cfg` ends as the task configs' does, and the saved one is a chain without that end."""
    now, then = config.to_json(cfg).get("optimizer"), (saved_config or {}).get("optimizer")
    if not (isinstance(now, dict) and isinstance(then, dict)):
        return False
    return now.get("2") == _FASTER_HEAD and "3" not in now and "1" in then and "2" not in then


def resumes_without_faster_head(cfg: config.Node, directory: RunDirectory) -> bool:
    """Whether the directory has a checkpoint of a run that `predates_faster_head`."""
    try:
        saved_config = directory.read_record().get("config")
    except ConfigError:  # There is no run yet, or claiming the directory will say what is wrong with it.
        return False
    return predates_faster_head(cfg, saved_config) and bool(steps_in(directory.checkpoints))


def without_faster_head(cfg: config.Node) -> config.Node:
    earlier = copy.deepcopy(cfg)
    del earlier["optimizer"][2]
    return earlier
