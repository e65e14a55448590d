"""Metrics, and the mergeable states that they and the losses are made of."""

from trainer.metrics.base import Metric
from trainer.metrics.everyday import Accuracy, Mean, TreeNorm
from trainer.states import Average, Collected, State, Sums

__all__ = ["Accuracy", "Average", "Collected", "Mean", "Metric", "State", "Sums", "TreeNorm"]
