"""Turns the way a command ends into a message and an exit status."""

import signal
import sys
from collections.abc import Callable
from typing import Any

from trainer.console import printable
from trainer.errors import Interrupted, TrainingError, UserError


def exit_status(command: Callable[[list[str]], None], argv: list[str]) -> int:
    """0 if it finished, 2 for a user's mistake, 1 for a run that can't go on, 128 + N after signal N."""
    previous = signal.signal(signal.SIGTERM, _interrupt)
    sys.unraisablehook = _report_unraisable
    try:
        command(argv)
    except (UserError, TrainingError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return 128 + getattr(interruption, "signal_number", signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _report_unraisable(unraisable: Any) -> None:
    """After a failed save, each write that was still under way finds orbax's event loop gone, and says so at length."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number, forced=True)
