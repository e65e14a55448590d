import re

import pytest

from tests.test_gpu_check import check_gpu


@pytest.mark.slow
def test_the_gpu_check_times_trl_where_that_is_installed():
    assert re.search(r"ours is [\d.]+ times as fast as TRL's best", check_gpu("--stages=speed"))
