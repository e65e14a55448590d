"""Two real processes on loopback, each with two devices."""

import contextlib
import socket

from tests.toy import start


@contextlib.contextmanager
def two_processes(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    processes = [start(*flags, *cluster, f"--process_id={n}", JAX_NUM_CPU_DEVICES="2") for n in range(2)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(processes, status=0):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs
