"""`python -m trainer predict RUN FILE ...`"""

import contextlib
import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath

from trainer.cli.flags import Parser, step_or_best
from trainer.errors import ConfigError
from trainer.system import console, files, runtime
from trainer.train.saved_run import SavedRun

_SAMPLING_FLAGS = {
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "seed": int,
}
_UNSAFE_IN_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # JSON itself escapes the codes below 32.


def run(argv: list[str]) -> None:
    parser = Parser(prog="python -m trainer predict", description="Writes a line of JSON for each row, in order.")
    parser.add_argument("run", metavar="RUN", help="a run's directory")
    parser.add_argument("paths", metavar="FILE", nargs="+", help="the rows, which need no labels")
    parser.add_argument("--step", type=step_or_best, help="a number or best; by default the newest")
    parser.add_argument("--output", metavar="JSONL", help="the file to write; by default the standard output")
    for name, kind in _SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name}", type=kind, help="for a language model, as in the sample command")
    parser.add_argument("--stop", action="append", help="for a language model: a string that ends an answer")
    flags, overrides = parser.parse(argv)
    options = {name: value for name in (*_SAMPLING_FLAGS, "stop") if (value := getattr(flags, name)) is not None}
    paths = [files.absolute(path) for path in flags.paths]
    output = None if flags.output is None else files.absolute(flags.output)
    if output is not None and (output.is_dir() or os.path.realpath(output) in map(os.path.realpath, paths)):
        raise ConfigError(f"--output needs the name of a file that is not an input, not {flags.output!r}.")
    runtime.enable_compilation_cache()
    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # Messages must not get in among the predictions.
        saved = SavedRun(flags.run, overrides, without_data=True)
        step = 0 if flags.step == 0 else saved.choose_step(flags.step)
        with saved.where_launched():
            lines = map(_line, saved.predictions(paths, step, options))
            if output is None:
                with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants, as `head` does.
                    stdout.flush()
                    stdout.buffer.writelines(lines)
                return
            count = _write(output, lines)
        console.say(f"{count:,} predictions by step {step} are in {flags.output}")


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


def _line(prediction: Any) -> bytes:
    plain = _plain(prediction)
    text = json.dumps(plain if isinstance(plain, dict) else {"preds": plain}, ensure_ascii=False)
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
