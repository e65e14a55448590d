"""Losses: classes that a config attaches, and plain functions with the same arithmetic."""

from trainer.losses.base import Loss
from trainer.losses.basic import L1, L2, SigmoidCrossEntropy, SoftmaxCrossEntropy
from trainer.losses.contrastive import InBatchNegatives
from trainer.losses.cross_entropy import LossConfig, SpecialLossNormalizingFactor
from trainer.losses.distillation import Distillation
from trainer.losses.easydel.functions import (
    compute_weighted_cross_entropy,
    compute_weighted_cross_entropy_and_accuracy,
    convert_special_loss_normalizing_factor_to_enum,
    cross_entropy_loss_and_accuracy,
    dynamic_cross_entropy_loss,
    get_loss_normalizing_factor_and_weights,
    onehot,
    sigmoid_cross_entropy_with_logits,
)
from trainer.losses.easydel.pair_functions import concatenated_inputs, get_batch_log_probs
from trainer.losses.easydel.task_functions import (
    ForCausalLMLoss,
    ForQuestionAnsweringLoss,
    ForSequenceClassificationLoss,
    ForTokenClassification,
    VisionLossMetrics,
    auxiliary_load_balancing_loss_func,
    fixed_cross_entropy,
    vision_causal_lm_loss,
)
from trainer.losses.heads import QuestionAnswering, SequenceClassification, TokenClassification
from trainer.losses.language import CausalLM, VisionCausalLM
from trainer.losses.load_balancing import LoadBalancing
from trainer.losses.model_loss import FunctionLoss, LossMetrics, ModelLoss
from trainer.losses.policy import GRPO, RLOO, PolicyLoss
from trainer.losses.preference.dpo import DPO, BradleyTerry
from trainer.losses.preference.kto import KTO
from trainer.losses.preference.pair_losses import PAIR_LOSSES, PairLoss, pair_loss
from trainer.losses.preference.pairs import Completions, Pairs, completion_log_probs
from trainer.tokens.scores import IGNORE_INDEX, TokenScores

__all__ = [
    "DPO",
    "GRPO",
    "IGNORE_INDEX",
    "KTO",
    "L1",
    "L2",
    "PAIR_LOSSES",
    "RLOO",
    "BradleyTerry",
    "CausalLM",
    "Completions",
    "Distillation",
    "ForCausalLMLoss",
    "ForQuestionAnsweringLoss",
    "ForSequenceClassificationLoss",
    "ForTokenClassification",
    "FunctionLoss",
    "InBatchNegatives",
    "LoadBalancing",
    "Loss",
    "LossConfig",
    "LossMetrics",
    "ModelLoss",
    "PairLoss",
    "Pairs",
    "PolicyLoss",
    "QuestionAnswering",
    "SequenceClassification",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "SpecialLossNormalizingFactor",
    "TokenClassification",
    "TokenScores",
    "VisionCausalLM",
    "VisionLossMetrics",
    "auxiliary_load_balancing_loss_func",
    "completion_log_probs",
    "compute_weighted_cross_entropy",
    "compute_weighted_cross_entropy_and_accuracy",
    "concatenated_inputs",
    "convert_special_loss_normalizing_factor_to_enum",
    "cross_entropy_loss_and_accuracy",
    "dynamic_cross_entropy_loss",
    "fixed_cross_entropy",
    "get_batch_log_probs",
    "get_loss_normalizing_factor_and_weights",
    "onehot",
    "pair_loss",
    "sigmoid_cross_entropy_with_logits",
    "vision_causal_lm_loss",
]
