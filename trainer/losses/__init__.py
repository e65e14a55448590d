"""Losses: classes that a config attaches, and plain functions with the same arithmetic."""

from trainer.losses.base import Loss
from trainer.losses.basic import L1, L2, SigmoidCrossEntropy, SoftmaxCrossEntropy
from trainer.losses.containers import (
    LossConfig,
    LossMetrics,
    SpecialLossNormalizingFactor,
    convert_special_loss_normalizing_factor_to_enum,
)
from trainer.losses.language import CausalLM
from trainer.losses.load_balancing import LoadBalancing, auxiliary_load_balancing_loss_func
from trainer.losses.padded_pairs import concatenated_inputs, get_batch_log_probs
from trainer.losses.pair_losses import PAIR_LOSSES, PairLoss, pair_loss
from trainer.losses.pairs import Completions, Pairs, completion_log_probs
from trainer.losses.preference import DPO, BradleyTerry
from trainer.losses.token_scores import IGNORE_INDEX, TokenScores

__all__ = [
    "DPO",
    "IGNORE_INDEX",
    "L1",
    "L2",
    "PAIR_LOSSES",
    "BradleyTerry",
    "CausalLM",
    "Completions",
    "LoadBalancing",
    "Loss",
    "LossConfig",
    "LossMetrics",
    "PairLoss",
    "Pairs",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "SpecialLossNormalizingFactor",
    "TokenScores",
    "auxiliary_load_balancing_loss_func",
    "completion_log_probs",
    "concatenated_inputs",
    "convert_special_loss_normalizing_factor_to_enum",
    "get_batch_log_probs",
    "pair_loss",
]
