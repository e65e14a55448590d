"""What accumulation relies on: a microbatch's gradient needs only the `coupling` of the others."""

import jax
import numpy as np
import pytest

from tests.loss_cases import TABLE, assert_close, bigram_scores, jit, packed, state_of
from trainer import losses

FIRST, SECOND = packed([[0, 1]]), packed([[2, 3, 4]])
CONFIG = losses.LossConfig(loss_normalizing_factor="AVERAGE_PER_SEQUENCE", divide_weight_sum=True)


def model(table, batch):
    return bigram_scores(table, batch) | {"router_logits": table[None, batch["input_ids"]]}


@pytest.mark.parametrize(
    ("loss", "is_coupled"),
    [
        (losses.CausalLM(config=CONFIG), False),
        (losses.VisionCausalLM(vision_mask="batch.input_ids"), False),
        (losses.DPO(loss_type="orpo"), False),
        (losses.DPO(loss_type="aot_unpaired"), True),
        (losses.LoadBalancing(top_k=2), True),
    ],
)
def test_coupling_suffices_and_needs_the_model_only_if_coupled(loss, is_coupled):
    def state(table, batch):
        return state_of(loss, model(table, batch), batch)

    @jit
    def run(table):
        other = state(table, SECOND)
        own, backward = jax.vjp(lambda x: state(x, FIRST), table)

        def gradient(rest):
            return backward(jax.grad(lambda own: own.merge(rest).compute())(own))

        return gradient(other), gradient(other.coupling().merge(other.emptied())), jax.tree.leaves(other.coupling())

    expected, actual, coupling = run(TABLE)
    assert_close(actual, expected)
    assert all(map(np.array_equal, coupling, run(-TABLE)[2])) != is_coupled
