"""Reinforcement learning: pipelines that train a model on its own samples. The losses are in `trainer.losses`."""

from trainer.rl.evaluator import RewardEvaluator
from trainer.rl.on_policy import OnPolicy
from trainer.rl.pipeline import Rollouts
from trainer.rl.reward_model import ModelReward
from trainer.rl.rewards import (
    OverlongPenalty,
    RepetitionPenalty,
    exact_match,
    math_accuracy,
    think_format,
    word_f1,
)

__all__ = [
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
