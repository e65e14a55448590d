"""Preference losses on packed microbatches against TRL's own code on one padded batch, in value and gradient."""

import collections
import types

import jax
import numpy as np
import pytest

from tests.loss_cases import REFERENCE, TABLE, assert_close, bigram_scores, evaluate, packed, padded_pairs
from trainer.losses import DPO, PAIR_LOSSES

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")

BETA = 0.3
SPLIT = [packed([[0, 1], []]), packed([[2], [3, 4]])]
INPUT_IDS, LABELS = (torch.tensor(padded_pairs()[f"concatenated_{name}"]).long() for name in ("input_ids", "labels"))


def token_log_probs(table):
    logits = table[INPUT_IDS[:, :-1]]
    return -torch.nn.functional.cross_entropy(logits.transpose(1, 2), LABELS[:, 1:], reduction="none")


def stand_in_trainer(**settings):
    """The attributes that TRL's loss methods read, without a tokenizer, a data set or a model."""
    accelerator = types.SimpleNamespace(device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x)
    return types.SimpleNamespace(accelerator=accelerator, beta=BETA, **settings)


def trl_dpo(table, loss_type, label_smoothing=0.0, reference=REFERENCE):
    trainer = stand_in_trainer(
        model=types.SimpleNamespace(training=False),
        args=types.SimpleNamespace(discopop_tau=trl.DPOConfig.discopop_tau),
        loss_types=[loss_type],
        loss_weights=[1.0],
        label_smoothing=label_smoothing,
        f_divergence_type="reverse_kl",
        precompute_ref_logps=True,
        aux_loss_enabled=False,
        use_weighting=False,
        ld_alpha=None,
        _total_train_tokens=0,
        _metrics={"eval": collections.defaultdict(list)},
    )
    log_probs = token_log_probs(table)
    unused = torch.zeros(log_probs.shape)
    output = types.SimpleNamespace(log_probs=log_probs, entropy=unused, mean_logits=unused, is_top1=unused.bool())
    inputs = {"input_ids": INPUT_IDS, "completion_mask": (LABELS >= 0).long()}
    inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = torch.tensor(reference).T
    return trl.DPOTrainer._compute_loss(trainer, lambda **_: output, inputs, False), trainer._metrics["eval"]


def assert_same(loss, theirs):
    table = torch.tensor(TABLE, requires_grad=True)
    expected = theirs(table)
    expected.backward()
    value, grads, metrics = evaluate(loss, bigram_scores, TABLE, SPLIT)
    assert_close((value, grads), (expected.item(), table.grad.numpy()))
    return jax.device_get(metrics)


@pytest.mark.parametrize("loss_type", sorted(set(PAIR_LOSSES) - {"kto", "kto_pair", "simpo", "orpo"}))
def test_dpo_trainer(loss_type):
    smoothing = 0.1 if PAIR_LOSSES[loss_type].smoothed and loss_type != "sigmoid" else 0.0  # TRL's sigmoid has none.
    loss = DPO(loss_type=loss_type, beta=BETA, label_smoothing=smoothing)
    assert_same(loss, lambda table: trl_dpo(table, loss_type, smoothing)[0])


def test_reference_free_and_its_metrics():
    zeros = np.zeros_like(REFERENCE)
    ours = assert_same(DPO(beta=BETA, reference_free=True), lambda table: trl_dpo(table, "sigmoid", 0, zeros)[0])
    theirs = trl_dpo(torch.tensor(TABLE), "sigmoid", 0, zeros)[1]
    theirs |= {"rewards/accuracy": theirs["rewards/accuracies"], "rewards/margin": theirs["rewards/margins"]}
    assert ours.keys() - theirs.keys() == {"prefers_chosen/after"}
    for name in ours.keys() & theirs.keys():
        assert_close(ours[name], theirs[name][0])


def mean_log_probs(table):
    return (token_log_probs(table).sum(1) / (LABELS >= 0).sum(1)).chunk(2)


def test_simpo():
    from trl.experimental.cpo import CPOTrainer

    trainer = stand_in_trainer(loss_type="simpo", simpo_gamma=0.7, alpha=0.0, label_smoothing=0.0)
    loss = DPO(loss_type="simpo", beta=BETA, simpo_gamma=0.7)
    assert_same(loss, lambda table: CPOTrainer.cpo_loss(trainer, *mean_log_probs(table))[0].mean())


def test_orpo():
    from trl.experimental.orpo import ORPOTrainer

    def theirs(table):
        odds_term = ORPOTrainer.odds_ratio_loss(stand_in_trainer(), *mean_log_probs(table))[0]
        return trl_dpo(table, "sft")[0] - odds_term.mean()

    assert_same(DPO(loss_type="orpo", beta=BETA), theirs)


def test_kto_pair_against_its_formula_in_torch():
    def theirs(table):
        chosen, rejected = token_log_probs(table).sum(1).view(2, -1) - torch.tensor(REFERENCE).T
        assert max(chosen.mean(), rejected.mean()) > 0  # So that a gradient passes through the baseline.
        gaps = torch.cat([chosen - rejected.mean().clamp(min=0), chosen.mean().clamp(min=0) - rejected])
        return (1 - torch.sigmoid(BETA * gaps)).mean()

    assert_same(DPO(loss_type="kto_pair", beta=BETA), theirs)
