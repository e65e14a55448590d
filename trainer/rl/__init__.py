"""Reinforcement learning: training and judging a model by its own samples. The losses are in `trainer.losses`."""

from trainer.rl.archive import Archive
from trainer.rl.evaluators import RewardEvaluator
from trainer.rl.on_policy import OnPolicy
from trainer.rl.reward_model import ModelReward
from trainer.rl.rewards import (
    OverlongPenalty,
    RepetitionPenalty,
    exact_match,
    math_accuracy,
    think_format,
    word_f1,
)
from trainer.rl.rollouts import Rollouts

__all__ = [
    "Archive",
    "ModelReward",
    "OnPolicy",
    "OverlongPenalty",
    "RepetitionPenalty",
    "RewardEvaluator",
    "Rollouts",
    "exact_match",
    "math_accuracy",
    "think_format",
    "word_f1",
]
