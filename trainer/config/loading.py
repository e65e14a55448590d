"""Finds and runs config files."""

import contextvars
import importlib
import os
import pathlib
import re
import sys
import traceback
import types

from trainer.config.names import user_file
from trainer.config.nodes import Node
from trainer.errors import ConfigError, UserError, suggest

CONFIG_MODULE_PREFIX = "_config_"

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]
_SHIPPED_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # Installed, and in a checkout.
_running: contextvars.ContextVar[tuple[pathlib.Path, ...]] = contextvars.ContextVar("running", default=())


def load(path_or_name: str | os.PathLike[str]) -> Node:
    """Runs a config file.

    Args:
        path_or_name: A Python file with a `get_config()`, or the name of a shipped config, such as `"dpo"`.

    Returns:
        The result of `get_config()`. An error in the file is raised as a `ConfigError` that names the line.

    Example:
        >>> cfg = trainer.config.load("sft")
        >>> cfg.train_ds.batch_size = 16
    """
    file = _find(os.fspath(path_or_name))
    outer = _running.get()
    if file in outer:
        raise ConfigError(f"{file.name} builds on itself.")
    # The suffix tells apart a user's dpo.py and the shipped one that it builds on.
    suffix = "_base" * sum(other.stem == file.stem for other in outer)
    token = _running.set((*outer, file))
    try:
        module = run_file(file, CONFIG_MODULE_PREFIX + re.sub(r"\W", "_", file.stem) + suffix)
        cfg = module.get_config() if hasattr(module, "get_config") else None
    except Exception as error:
        if outer:  # The outermost load names the innermost line.
            raise
        raise ConfigError(_explain(error, file)) from None
    finally:
        _running.reset(token)
    if not hasattr(module, "get_config"):
        raise ConfigError(f"{file} defines no get_config().")
    if not isinstance(cfg, Node):
        got = "None" if cfg is None else f"a {type(cfg).__name__}"
        raise ConfigError(
            f"{file}: get_config() returned {got}. It must return a recorded call, such as trainer.Trainer() "
            "with trainer imported inside `with config.imports():`."
        )
    return cfg


def load_sweep(path_or_name: str) -> dict[str, list[str]] | list[dict[str, str]]:
    """A config file's `sweep()`, a grid or a list of points, with each value as an override would give it."""
    file = _find(path_or_name)
    try:
        module = run_file(file, f"{CONFIG_MODULE_PREFIX}sweep")
        sweep = module.sweep() if hasattr(module, "sweep") else None
        sweep = sweep if sweep is None or isinstance(sweep, dict) else list(sweep)
    except Exception as error:
        raise ConfigError(_explain(error, file)) from None
    if isinstance(sweep, dict) and all(isinstance(values, list | tuple | range) for values in sweep.values()):
        return {path: [_as_override(value) for value in values] for path, values in sweep.items()}
    if isinstance(sweep, list) and all(isinstance(point, dict) for point in sweep):
        return [{path: _as_override(value) for path, value in point.items()} for point in sweep]
    raise ConfigError(
        f'give --grid=PATH=A,B, or in {file.name} a sweep() that returns {{"seed": [0, 1]}} or [{{"seed": 0}}, ...].'
    )


def _as_override(value: object) -> str:
    return repr(value) if isinstance(value, str) and not (value.isidentifier() and value != "None") else str(value)


def run_file(file: pathlib.Path, name: str) -> types.ModuleType:
    """Runs a file as the module `name`, never from cached bytecode."""
    make_importable(file.parent)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def make_importable(*folders: pathlib.Path) -> None:
    """Puts the folders and the working directory on the path for good, since constructors may import late."""
    for folder in (pathlib.Path.cwd(), *folders):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def shipped_folder() -> pathlib.Path:
    return next((folder for folder in _SHIPPED_FOLDERS if folder.is_dir()), _SHIPPED_FOLDERS[0])


def shipped_configs() -> dict[str, pathlib.Path]:
    return {file.stem: file for file in sorted(shipped_folder().glob("[!_]*.py"))}


def _find(name: str) -> pathlib.Path:
    path = pathlib.Path(name).expanduser()
    if os.path.isfile(path) and (path.suffix or path.name != name):
        return path.resolve()
    shipped = shipped_configs()
    if name in shipped:
        return shipped[name]
    if path.name == name and not path.suffix:
        hint = f"For the file, write {name}.py." if os.path.isfile(f"{name}.py") else suggest(name, shipped)
        raise ConfigError(f"there is no shipped config named {name!r}. {hint}")
    nearby = [str(file) for file in sorted(path.parent.glob("*.py"))]
    raise ConfigError(f"there is no config file {name!r}. {suggest(name, [*nearby, *shipped])}")


def raised_at(error: BaseException) -> str:
    """The file and line that raised an error, for a message that is printed without a traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}, line {frame.lineno}"


def _explain(error: Exception, file: pathlib.Path) -> str:
    """The error, after the innermost line of the user's own code that led to it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    where = str(file)
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(CONFIG_MODULE_PREFIX) or (user_file(module) and frame.f_code.co_filename[0] != "<"):
            where = f"{frame.f_code.co_filename}:{line}"
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return f"{where}: {kind}{error}"
