"""What a stage's process is told, and how it reports. It needs only the standard library, for TRL's sake."""

import dataclasses
import faulthandler
import json
import os
import pathlib
import signal
import sys

from sizes import SIZES

VARIABLE = "GPU_CHECK_STAGE"
PASSED, FAILED, MEASURED, SKIPPED = "passed", "FAILED", "measured", "skipped"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    size: str
    scratch: str
    """A folder that all stages share."""
    results: str
    """A file of JSON Lines. It may hold earlier checks, so each line names its own."""
    check_id: str
    deadline: float = 0
    """When the process will be stopped, by `time.time`."""

    @property
    def sizes(self):
        return SIZES[self.size]

    def path(self, name):
        return pathlib.Path(self.scratch, name)

    def record(self, verdict, text, **figures):
        """Several processes add to the file at once, which is safe if each line is a single write."""
        line = {"check": self.check_id, "stage": self.name, "verdict": verdict, "text": text, **figures}
        with open(self.results, "ab", buffering=0) as file:
            file.write(f"{json.dumps(line, default=float)}\n".encode())

    def expect(self, holds, text, **figures):
        """A stage goes on after a failure, so that one run says all that it can."""
        self.record(PASSED if holds else FAILED, text, **figures)

    def findings(self):
        """Those of all stages of this check so far."""
        *lines, _unfinished = pathlib.Path(self.results).read_text().split("\n")
        return [json.loads(line) for line in lines if line.startswith(f'{{"check": "{self.check_id}"')]

    def earlier(self, figure):
        """A figure that another process of this stage has recorded, or None."""
        return next((line[figure] for line in self.findings() if line["stage"] == self.name and figure in line), None)

    def as_variable(self):
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def serve(*functions):
    """Calls the function that the command names, once it is this process's turn. Its imports are then behind it."""
    faulthandler.register(signal.SIGUSR1)  # It shows where a process hangs.
    if not (deadline := sys.stdin.readline()):
        return
    stage = dataclasses.replace(Stage(**json.loads(os.environ[VARIABLE])), deadline=float(deadline))
    name, *arguments = sys.argv[1:]
    {function.__name__: function for function in functions}[name](stage, *arguments)
