"""Metrics, and the mergeable states that they and the losses are made of."""

from trainer.core.states import Average, Collected, State, Sums
from trainer.metrics.base import Metric
from trainer.metrics.basic import Accuracy, Mean, MicroF1, Pearson, TreeNorm, for_problem
from trainer.metrics.embeddings import Retrieval, Similarity
from trainer.metrics.roc import RocAuc
from trainer.metrics.spans import AnswerMatch, EntityF1

__all__ = [
    "Accuracy",
    "AnswerMatch",
    "Average",
    "Collected",
    "EntityF1",
    "Mean",
    "Metric",
    "MicroF1",
    "Pearson",
    "Retrieval",
    "RocAuc",
    "Similarity",
    "State",
    "Sums",
    "TreeNorm",
    "for_problem",
]
