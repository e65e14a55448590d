"""`python -m trainer predict RUN FILE ...`"""

import contextlib
import dataclasses
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath

from trainer.cli.baseline import Baseline, add_model_arguments, open_model
from trainer.cli.data_files import check_output, named_inputs
from trainer.cli.flags import Parser, step_or_best
from trainer.cli.sample import add_sampling_flags, sampling_options
from trainer.errors import ConfigError
from trainer.system import console, files, runtime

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
    paths, overrides = named_inputs(flags.paths, overrides)
    output = None if flags.output is None else files.absolute(flags.output)
    runtime.enable_compilation_cache()
    stdout = sys.stdout
    # Messages must not get in among the predictions, except on a screen, where they share it with the progress bar.
    with contextlib.redirect_stdout(stdout if stdout.isatty() else sys.stderr):
        saved = open_model(flags, overrides, without_data=True)
        if isinstance(saved, Baseline):
            saved = saved.answering_chats()
        if output is not None:
            check_output(output, paths, saved, own_start=b'{"row": ')
        step = 0 if flags.step == 0 else saved.choose_step(flags.step)
        with saved.where_launched():
            lines = itertools.starmap(
                _line, enumerate(saved.predictions(list(map(epath.Path, paths)), step, options), start=1)
            )
            if output is None and stdout.isatty():
                for line in lines:
                    console.say(line.decode().rstrip())
                return
            if output is None:
                with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants, as `head` does.
                    stdout.flush()
                    stdout.buffer.writelines(lines)
                return
            count = _write(output, lines)
        by = flags.run if isinstance(saved, Baseline) else f"step {step}"
        console.say(f"{count:,} predictions by {by} are in {flags.output}")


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
