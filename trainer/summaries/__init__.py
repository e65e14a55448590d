"""Summaries: histograms, images and text for TensorBoard."""

from trainer.summaries.answers import Answers
from trainer.summaries.base import HistogramValue, ImagesValue, Summary, TextValue
from trainer.summaries.histogram import Histogram
from trainer.summaries.image_tokens import PredictedImages
from trainer.summaries.samples import FirstRows, Images, Text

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
