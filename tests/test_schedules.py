import numpy as np
import pytest

from trainer.schedules import WarmupDecay


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"decay": "linear"}, [2, 4, 6, 4.5, 3, 1.5]),
        ({"decay": "cosine", "final_share": 0.5}, [2, 4, 6, 4.5 + 1.5 / 2**0.5, 4.5, 4.5 - 1.5 / 2**0.5]),
        ({"decay": "constant", "warmup_share": 0}, [6] * 6),
    ],
)
def test_rates_worked_by_hand(options, rates):
    schedule = WarmupDecay(**{"peak": 6, "total_steps": 6, "warmup_share": 1 / 3} | options)
    np.testing.assert_allclose(schedule(np.arange(6)), rates, rtol=1e-6)
