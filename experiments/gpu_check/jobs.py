"""Runs the stages' processes, side by side or in turn. None of them can stop the others, or outlast its time."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time

from stage import FAILED, MEASURED, Stage

_LINES_KEPT = 80


@dataclasses.dataclass
class Job:
    """One process of a stage. Once started it imports its libraries, and then waits until it is told to go."""

    stage: Stage
    title: str
    command: list
    environment: dict
    process: subprocess.Popen | None = None
    deadline: float = 0

    def start(self):
        if self.process is None:
            self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
            self.process = subprocess.Popen(
                self.command,
                env=self.environment | self.stage.as_variable(),
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that its own children can be ended with it.
                bufsize=0,
            )

    def go(self, deadline):
        self.start()
        self._began, self.deadline = time.time(), deadline
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:  # Its imports may have failed.
            pipe.write(f"{deadline}\n".encode())

    def has_ended(self):
        """If it has, or if its time is up, this records how it ended and what it printed."""
        status, seconds = self.process.poll(), time.time() - self._began
        if status is None and time.time() < self.deadline:
            return False
        if status is None:
            self.process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
        self.kill()
        self._log.seek(0)
        log = self._log.read().splitlines()[-_LINES_KEPT:]
        if status == 0:
            verdict, text = MEASURED, f"took {seconds:.0f} s"
        elif status is None:
            verdict, text = FAILED, f"was stopped after {seconds:.0f} s"
        else:
            verdict, text = FAILED, f"ended with status {status}: {''.join(log[-1:])}"
        self.stage.record(verdict, f"{self.title} {text}", seconds=seconds, log=log)
        return True

    def kill(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A driver may hold on to it.
                self.process.wait(5)
            self.process = None


def run(jobs, *, at_once, seconds_each, last_start, deadline, meanwhile):
    """Runs the jobs in order, `at_once` at a time, and calls `meanwhile` often. Times are those of `time.time`."""
    waiting, running = list(jobs), []
    while waiting or running:
        while waiting and len(running) < at_once:
            job = waiting.pop(0)
            if time.time() < last_start:
                job.go(min(deadline, time.time() + seconds_each))
                running.append(job)
            else:
                job.stage.record(FAILED, f"{job.title} was not run, since no time was left")
        time.sleep(0.1)
        running = [job for job in running if not job.has_ended()]
        meanwhile()
