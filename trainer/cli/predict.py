"""`python -m trainer predict RUN FILE ...`"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from trainer import config
from trainer.cli.baseline import Baseline, add_model_arguments, open_model
from trainer.cli.flags import Parser, step_or_best
from trainer.cli.sample import add_sampling_flags, sampling_options
from trainer.data.readers import find_files
from trainer.data.readers.hub_datasets import absolute_unless_hub_name
from trainer.errors import ConfigError, DataError
from trainer.system import console, files, runtime
from trainer.train.saved_run import Opened, SavedRun

_UNSAFE_IN_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # JSON itself escapes the codes below 32.


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer predict", description="Writes a line of JSON for each row, in order.")
    add_model_arguments(parser)
    parser.add_argument("paths", metavar="FILE", nargs="+", help="the rows, which need no labels")
    parser.add_argument("--step", type=step_or_best, help="a number, best or last; by default as in the export")
    parser.add_argument("--output", metavar="JSONL", help="the file to write; by default the standard output")
    add_sampling_flags(parser)
    flags, overrides = parser.parse(argv)
    options = sampling_options(flags)
    paths = [absolute_unless_hub_name(path) for path in flags.paths]
    output = None if flags.output is None else files.absolute(flags.output)
    runtime.enable_compilation_cache()
    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Messages must not get in among the predictions.
        saved = open_model(flags, overrides, without_data=True)
        if isinstance(saved, Baseline):
            saved = saved.answering_chats()
        if output is not None:
            _check_output(output, paths, saved)
        step = 0 if flags.step == 0 else saved.choose_step(flags.step)
        with saved.where_launched():
            lines = itertools.starmap(_line, enumerate(saved.predictions(paths, step, options), start=1))
            if output is None:
                with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants, as `head` does.
                    stdout.flush()
                    stdout.buffer.writelines(lines)
                return
            count = _write(output, lines)
        by = flags.run if isinstance(saved, Baseline) else f"step {step}"
        console.say(f"{count:,} predictions by {by} are in {flags.output}")


def _check_output(output: epath.Path, inputs: Sequence[epath.Path], saved: Opened) -> None:
    """Refuses to write over an input, the run's data or its own files, by whatever name."""
    if output.is_dir():
        raise ConfigError(f"--output needs the name of a file, and {output} is a folder.")
    if not output.exists():
        return
    for path in inputs:
        if _is_among(output, str(path)):
            raise ConfigError(f"--output would overwrite {output}, which is an input. Give another name.")
    with saved.where_launched():
        settings = saved.record["config"] if isinstance(saved, SavedRun) else config.to_json(saved.config_with([]))
        for field, text in _texts_in(settings):
            # Only a `path` is a glob or a folder of data, but any field may name a file, as `labels` can.
            if _is_among(output, text) if field.endswith("path") else _is_same(output, text):
                raise ConfigError(f"--output would overwrite {output}, which is the run's {field}. Give another name.")
    owner, folder = ("model", saved.name) if isinstance(saved, Baseline) else ("run", str(saved.directory))
    if _is_inside(output, folder):
        with output.open("rb") as file:
            if not file.readline(100).startswith(b'{"row": '):  # Earlier predictions may be replaced.
                raise ConfigError(
                    f"--output would overwrite {output}, which is part of the {owner}. Give another name."
                )


def _texts_in(value: object, field: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a saved config, with the name of the field that holds it."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for child in value:
            yield from _texts_in(child, field)
    elif isinstance(value, dict):
        for name, child in value.items():
            yield from _texts_in(child, field if name.startswith("$") else name)


def _is_among(file: epath.Path, path: str) -> bool:
    """Whether `file` is in the folder `path`, or is one of the files that a pipeline reads for that path."""
    if _is_inside(file, path):
        return True
    if files.is_remote(path) != files.is_remote(file):  # Looking would list a bucket, or download from the hub.
        return False
    try:
        return any(_is_same(file, str(each)) for each in find_files(path))
    except DataError:  # The training data may be gone.
        return False


def _is_same(file: epath.Path, path: str) -> bool:
    try:
        return str(file) == path or os.path.samefile(file, os.path.expanduser(path))
    except (OSError, ValueError):
        return False


def _is_inside(file: epath.Path, folder: str) -> bool:
    real = file if files.is_remote(file) else epath.Path(os.path.realpath(file))
    return any(_is_same(parent, folder.rstrip("/")) for parent in (*file.parents, *real.parents))


def _write(output: epath.Path, lines: Iterable[bytes]) -> int:
    """The file appears only once it is complete."""
    count, draft = 0, files.draft_of(output)
    try:
        file = draft.open("wb")
    except OSError as error:
        raise ConfigError(f"--output: can't write {output}: {files.reason_of(error)}.") from None
    try:
        with file:
            for line in lines:
                file.write(line)
                count += 1
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
    return count


def _line(row: int, prediction: Any) -> bytes:
    plain = _plain(prediction)
    fields = plain if isinstance(plain, dict) else {"preds": plain}
    text = json.dumps({"row": row, **fields}, ensure_ascii=False)
    return _UNSAFE_IN_A_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it. A number that is not finite becomes `null`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(name): _plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
