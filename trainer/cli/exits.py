"""Turns the way a command ends into a message and an exit status."""

import signal
import sys
from collections.abc import Callable

from trainer.console import printable
from trainer.errors import Interrupted, TrainingError, UserError


def exit_status(command: Callable[[list[str]], None], argv: list[str]) -> int:
    """0 if it finished, 2 for a user's mistake, 1 for a run that can't go on, 128 + N after signal N."""
    previous = signal.signal(signal.SIGTERM, _interrupt)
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


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number, forced=True)
