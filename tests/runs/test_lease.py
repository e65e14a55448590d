import os
import threading
import time

import pytest
from etils import epath

from trainer.errors import ConfigError
from trainer.runs import lease


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.3)
    return epath.Path(tmp_path, ".lock")


def test_a_second_holder_is_refused_until_the_first_lets_go(file):
    with lease.holding(file, "first"):
        assert lease.is_held(file)
        with pytest.raises(ConfigError, match="second"), lease.holding(file, "second"):
            pass
        assert lease.is_held(file)
    assert not lease.is_held(file) and not file.exists()


def test_the_lease_of_a_killed_launch_expires_whatever_its_clock_said(file):
    file.write_text(f"killed {time.time() + 3600}")
    with lease.holding(file, "refused"):
        assert "killed" not in file.read_text()


def test_a_holder_that_was_replaced_ends_its_process(file, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda status: ended.set())
    with lease.holding(file, "refused"):
        for _ in range(100):
            lease._write(file, "another")
            if ended.wait(0.5):
                break
    assert ended.is_set()
