"""Turns SIGINT, SIGTERM and SIGHUP into a request to stop after the current update."""

import signal
import threading
from typing import Any, Self, SupportsInt

from trainer.errors import Interrupted, stop_signals
from trainer.system import hosts


class StopRequest:
    """While active, it notes the first signal. A second Ctrl-C interrupts at once; a scheduler may repeat SIGTERM."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._agreed: SupportsInt = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_requested(self) -> None:
        """Every process raises at the same call, whichever of them got the signal."""
        earlier, self._agreed = self._agreed, hosts.highest(self.signal_number or 0)
        # The devices' answer is read one call later, so that waiting for it leaves them no idle time.
        if number := int(self._agreed if isinstance(self._agreed, int) else earlier):
            raise Interrupted(number)

    def _note(self, number: int, frame: object) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise Interrupted(number, forced=True)
        self.signal_number = number
