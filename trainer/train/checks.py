"""The checks of `checkify_error_categories`, and where in the source one of them has failed."""

import os
import pathlib
import traceback
from collections.abc import Iterable

import jax
from jax.experimental import checkify

from trainer.config.names import is_users_path
from trainer.errors import ConfigError, suggest
from trainer.system import files

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]
_JAX = os.path.dirname(jax.__file__) + os.sep
_CHECKS = {
    "nan": checkify.nan_checks,
    "div": checkify.div_checks,
    "float": checkify.float_checks,
    "index": checkify.index_checks,
    "user": checkify.user_checks,
}


def error_types(categories: Iterable[str | type]) -> frozenset[type]:
    errors: set[type] = set()
    for category in categories:
        if not isinstance(category, str):
            errors.add(category)
        elif category in _CHECKS:
            errors |= _CHECKS[category]
        else:
            raise ConfigError(f"checkify_error_categories: there is no {category!r}. {suggest(category, _CHECKS)}")
    return frozenset(errors)


def describe_failure(error: checkify.Error) -> str | None:
    """The failed check, if there is one, with the user's line that led to it and the library's line that failed.

    An operation of the backward pass has the line of the forward pass that it differentiates.
    """
    if (failure := error.get_exception()) is None:
        return None
    frames = traceback.extract_tb(failure.traceback_info.as_python_traceback())
    # Whatever called the step, such as the user's script, had no part in the operation.
    entry = max((number for number, frame in enumerate(frames) if frame.name == "_guarded_step"), default=0)
    inside = [frame for frame in frames[entry:] if not frame.filename.startswith("<")]
    users = [frame for frame in inside if _is_users(frame)]
    outside_jax = [frame for frame in inside if not frame.filename.startswith(_JAX)]
    shown = users[-1:] + [frame for frame in outside_jax[-1:] if frame not in users]
    places = (f"{files.shown(frame.filename)}:{frame.lineno}, in {frame.name}: {frame.line}" for frame in shown)
    return "\n  at ".join([str(failure), *places])


def _is_users(frame: traceback.FrameSummary) -> bool:
    path = pathlib.Path(frame.filename).resolve()
    return is_users_path(path) and not path.is_relative_to(_PACKAGE)
