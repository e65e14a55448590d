"""Summaries: histograms, images and text for TensorBoard."""

from trainer.summaries.answers import Answers
from trainer.summaries.arrays import FirstRows, Histogram, Images, PredictedImages, Text
from trainer.summaries.base import CountsValue, HistogramValue, ImagesValue, Summary, TextValue
from trainer.summaries.confusion import ConfusionMatrix

__all__ = [
    "Answers",
    "ConfusionMatrix",
    "CountsValue",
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
