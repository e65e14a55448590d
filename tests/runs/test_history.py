"""Logs that grow large."""

import tracemalloc

from trainer.runs import log_file
from trainer.runs.directory import RunDirectory
from trainer.runs.history import History, read_rows
from trainer.runs.reports.records import RunRecords
from trainer.system import files


def log(directory, steps):
    history = History()
    history.open(directory.path, steps[0] - 1)
    for step in steps:
        history.write_rollouts(step, [{"reward": step % 7, "completion": "word " * 200}] * 16)
        history.flush()
    history.close()


def test_resuming_and_reporting_do_not_hold_the_rollouts(tmp_path):
    (directory := RunDirectory(tmp_path)).write_record({})
    log(directory, range(1, 1001))
    tracemalloc.start()
    log(directory, [900])
    shown = RunRecords.read("run", directory).rollouts
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < directory.rollouts_file.stat().length / 4
    assert [(row["step"], row["reward"]) for row in (shown["Best"][0], shown["Worst"][0])] == [(895, 6), (896, 0)]
    assert [row["step"] for row in read_rows(directory.rollouts_file)[::16]] == list(range(1, 901))


def test_a_bucket_gets_a_long_log_in_parts(tmp_path, monkeypatch):
    uploads, write = [], files.write_atomically
    monkeypatch.setattr(log_file, "_BYTES_IN_A_PART", 40_000)
    monkeypatch.setattr(files, "is_remote", lambda path: True)
    monkeypatch.setattr(files, "write_atomically", lambda path, data: uploads.append(len(data)) or write(path, data))
    log(directory := RunDirectory(tmp_path), range(1, 31))
    log(directory, range(20, 41))
    assert max(uploads) < 60_000
    assert [row["step"] for row in read_rows(directory.rollouts_file)[::16]] == list(range(1, 41))
