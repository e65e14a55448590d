import os
import pathlib
import signal
import time


def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What to repeat.
    """
    if folder := os.environ.get("KILL_AFTER_CHECKPOINT"):
        time.sleep(0.3)  # The checkpoint is written in the background.
        if any(path.name.isdecimal() and path.name != "0" for path in pathlib.Path(folder).glob("*")):
            os.kill(os.getpid(), signal.SIGKILL)
    return text
