"""Reinforcement learning: a pipeline that samples and rewards completions. The losses are in `trainer.losses`."""

from trainer.rl.evaluator import RewardEvaluator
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
    "OverlongPenalty",
    "RepetitionPenalty",
    "RewardEvaluator",
    "Rollouts",
    "exact_match",
    "math_accuracy",
    "think_format",
    "word_f1",
]
