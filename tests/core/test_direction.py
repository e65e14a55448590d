import pytest

from trainer.checkpoints import Checkpointer
from trainer.errors import ConfigError

VALUES = {1: 0.5, 2: 0.9, 3: 0.1}


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("metrics/accuracy", 2),
        ("metrics/entities/f1", 2),
        ("metrics/lossless_match", 2),
        ("losses/total", 3),
        ("losses/reward", 3),
        ("metrics/perplexity", 3),
        ("metrics/arc_easy/acc_norm", 2),
        ("metrics/wikitext/bits_per_byte", 3),
    ],
)
def test_a_metrics_name_gives_its_direction(name, best):
    assert Checkpointer(best_metric=f"eval/{name}").best_step(VALUES) == best


def test_a_name_that_does_not_tell_needs_a_mode():
    with pytest.raises(ConfigError, match="Set best_mode to min or max"):
        Checkpointer(best_metric="eval/metrics/reward_std")
    assert Checkpointer(best_metric="eval/metrics/reward_std", best_mode="min").best_step(VALUES) == 3
