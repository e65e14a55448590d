"""Summaries: histograms, images and text for TensorBoard."""

from trainer.summaries.answers import Answers
from trainer.summaries.arrays import FirstRows, Histogram, Images, PredictedImages, Text
from trainer.summaries.base import HistogramValue, ImagesValue, Summary, TextValue

__all__ = [
    "Answers",
    "FirstRows",
    "Histogram",
    "HistogramValue",
    "Images",
    "ImagesValue",
    "PredictedImages",
    "Summary",
    "Text",
    "TextValue",
]
