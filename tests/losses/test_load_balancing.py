import numpy as np
import pytest

from tests.loss_cases import assert_close, evaluate, normal, packed
from trainer.errors import ConfigError
from trainer.losses import LoadBalancing, auxiliary_load_balancing_loss_func

ROUTERS = normal(0, 2, 7, 4)


def router(table, batch):
    return {"router_logits": table[:, batch["input_ids"]]}


def test_the_split_and_the_padding_change_nothing():
    whole = evaluate(LoadBalancing(top_k=2), router, ROUTERS, [packed([[0, 1]], width=12)])
    assert_close(
        evaluate(LoadBalancing(top_k=2), router, ROUTERS, [packed([[0]], width=8), packed([[1]], width=32)]), whole
    )
    assert np.abs(whole[1]).max() > 0.01


@pytest.mark.parametrize(
    ("tokens", "loss", "entropy", "busiest"), [([0, 1, 2, 3], 1, 1, 0.25), ([0, 0, 0, 0], 2.8, 0, 1)]
)
def test_even_and_collapsed_routing(tokens, loss, entropy, busiest):
    table = np.log(0.1 + 0.6 * np.eye(4, dtype=np.float32))[None]
    value, _, metrics = evaluate(LoadBalancing(top_k=1, mask=None), router, table, [{"input_ids": np.array([tokens])}])
    assert_close((value, metrics), (loss, {"experts/entropy_share": entropy, "experts/busiest_share": busiest}))


def test_no_experts():
    assert auxiliary_load_balancing_loss_func(None, 4, 2) == 0
    with pytest.raises(ConfigError, match="experts"):
        LoadBalancing(top_k=2).get_state(None)


def test_a_mask_must_fit():
    with pytest.raises(ConfigError, match="does not fit"):
        LoadBalancing(top_k=2).get_state(ROUTERS, np.ones((2, 3)))
