import logging

import pytest

from trainer.checkpoints.storage import Saver


@pytest.mark.parametrize(("file", "is_shown"), [("orbax/write.py", False), ("mine/write.py", True)])
def test_asyncio_logs_a_failed_write_unless_we_report_it(file, is_shown, caplog):
    Saver()
    try:
        exec(compile("raise OSError('the disk is full')", file, "exec"))
    except OSError:
        logging.getLogger("asyncio").exception("Future exception was never retrieved")
    assert ("the disk is full" in caplog.text) == is_shown
