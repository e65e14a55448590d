"""Summaries: histograms, images and text for TensorBoard."""

from trainer.summaries.base import HistogramValue, ImagesValue, Summary, TextValue
from trainer.summaries.histogram import Histogram
from trainer.summaries.image_tokens import PredictedImages
from trainer.summaries.samples import FirstRows, Images, Text

__all__ = [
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
