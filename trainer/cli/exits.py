"""Turns the way a command ends into a message and an exit status."""

import contextlib
import inspect
import signal
import sys
from collections.abc import Callable
from typing import Any

from trainer.core import secrets
from trainer.errors import Interrupted, TrainingError, UserError, stop_signals
from trainer.system import console, files


def exit_status(command: Callable[[list[str]], None], argv: list[str]) -> int:
    """0 if it finished, 2 for a user's mistake, 1 for a run that can't go on, 128 + N after signal N."""
    previous = {number: signal.signal(number, _interrupt) for number in stop_signals() if number != signal.SIGINT}
    sys.unraisablehook = _report_unraisable
    try:
        command(argv)
    except (UserError, TrainingError) as error:
        _complain(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        if error.errno not in files.STORAGE_ERRORS:
            raise
        _complain(f"error: {error.filename or 'a file'}: {files.reason_of(error)}. Launch again to retry.")
        return 1
    except KeyboardInterrupt as interruption:
        _complain(str(interruption) or "Interrupted.")
        return 128 + getattr(interruption, "signal_number", signal.SIGINT)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for stream in (sys.stdout, sys.stderr):  # If Python's own last flush failed, it would change the status.
            try:
                stream.flush()
            except OSError:
                console.discard(stream)
    return 0


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        print(console.printable(secrets.hide(message)), file=sys.stderr)


def _report_unraisable(unraisable: Any) -> None:
    """After orbax fails, each read or write that was still under way finds its event loop gone, and says so."""
    is_orbax_task = inspect.iscoroutine(task := unraisable.object) and "orbax" in task.cr_code.co_filename
    if not is_orbax_task and str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number, forced=True)
