"""`imports()`: turns the names that a block imports into recorders, and touches nothing else in the process."""

import ctypes
import dis
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from trainer.config.names import public_name
from trainer.config.nodes import Recorder, record
from trainer.errors import ConfigError


class imports:
    """Records the calls on the names that are imported in its block, so that they can be made after the overrides.

    Example:
        >>> with trainer.config.imports():
        ...     import optax
        >>> optax.adam(0.1)
        optax.adam(learning_rate=0.1)
    """

    def __enter__(self) -> None:
        self._start = sys._getframe(1).f_lasti

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            return
        frame = sys._getframe(1)
        local_names = frame.f_locals
        for store, source in _imports_between(frame.f_code, self._start, frame.f_lasti):
            name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
            namespace = frame.f_globals if store.opname == "STORE_GLOBAL" else local_names
            if name in namespace:
                value = namespace[name]
                known_as = public_name(value) if inspect.ismodule(value) or source is None else source
                namespace[name] = record(value, known_as or name)
        if sys.version_info < (3, 13):  # Before then, a function's f_locals is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _imports_between(code: types.CodeType, start: int, end: int) -> Iterator[tuple[dis.Instruction, str | None]]:
    """The instruction that stores each imported name, and the full name as written (None for a relative import).

    Comparing the namespace before and after would miss a name that was already imported.
    """
    block = [op for op in dis.get_instructions(code) if start < op.offset < end and op.opname != "EXTENDED_ARG"]
    module, relative = "", False
    for index, op in enumerate(block):
        if op.opname == "IMPORT_STAR" or op.argrepr == "INTRINSIC_IMPORT_STAR":
            raise ConfigError(f"'from {module} import *' can't be recorded. Name what you import.")
        if op.opname == "IMPORT_NAME":
            module, relative = op.argval, bool(block[index - 2].argval)
        elif op.opname.startswith("STORE_") and (previous := block[index - 1]).opname.startswith("IMPORT_"):
            yield op, None if relative else f"{module}.{previous.argval}"


def recorder_used_by(obj: Any) -> str | None:
    """A recorded name that the body of this function or class uses. When run, it would get nodes for results."""
    members = vars(obj).values() if isinstance(obj, type) else [obj]
    for member in members:
        function = inspect.unwrap(member) if isinstance(member, types.FunctionType) else None
        if isinstance(function, types.FunctionType):
            for name, value in outer_names(function).items():
                if isinstance(value, Recorder):
                    return name
    return None


def outer_names(function: types.FunctionType) -> dict[str, Any]:
    """The globals and enclosing variables that a function reads."""
    found = {}
    codes = [function.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
        found.update({name: function.__globals__[name] for name in names if name in function.__globals__})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            found[name] = cell.cell_contents
    return found
