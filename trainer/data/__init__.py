"""Data pipelines: from files or arrays to the batches of an update."""

from trainer.data.chat.rows import Placeholder, Row
from trainer.data.dataset import Dataset
from trainer.data.example import Example, Tally
from trainer.data.feed import Batch, Feed, Launch
from trainer.data.images.augmentations import RandomCrop, RandomFlip
from trainer.data.images.codebook import PatchCodebook
from trainer.data.in_memory import InMemory, Stream
from trainer.data.model_columns import ModelColumn
from trainer.data.pipeline import HeldOut, Pipeline
from trainer.data.predictors import Predictor
from trainer.data.readers import FileFormat, Record
from trainer.data.runner import Runner
from trainer.data.sources import if_sample, sample_path
from trainer.data.tasks.classification import Classification
from trainer.data.tasks.image_classification import ImageClassification, PretrainedImageClassification
from trainer.data.tasks.plain_text import Text
from trainer.data.tasks.preference import PaddedPreference, Preference
from trainer.data.tasks.prompts import Prompt, Prompts
from trainer.data.tasks.questions import Questions
from trainer.data.tasks.seq2seq import Seq2Seq
from trainer.data.tasks.seq2seq_preference import Seq2SeqPreference
from trainer.data.tasks.sft import SFT
from trainer.data.tasks.tagging import Tagging
from trainer.data.tasks.text_pairs import ScoredPairs, TextPairs
from trainer.data.tasks.unpaired import Unpaired
from trainer.data.tasks.vision_chat import VisionPreference, VisionSFT
from trainer.data.tasks.vision_text import VisionText
from trainer.data.token_pipeline import TokenPipeline

__all__ = [
    "SFT",
    "Batch",
    "Classification",
    "Dataset",
    "Example",
    "Feed",
    "FileFormat",
    "HeldOut",
    "ImageClassification",
    "InMemory",
    "Launch",
    "ModelColumn",
    "PaddedPreference",
    "PatchCodebook",
    "Pipeline",
    "Placeholder",
    "Predictor",
    "Preference",
    "PretrainedImageClassification",
    "Prompt",
    "Prompts",
    "Questions",
    "RandomCrop",
    "RandomFlip",
    "Record",
    "Row",
    "Runner",
    "ScoredPairs",
    "Seq2Seq",
    "Seq2SeqPreference",
    "Stream",
    "Tagging",
    "Tally",
    "Text",
    "TextPairs",
    "TokenPipeline",
    "Unpaired",
    "VisionPreference",
    "VisionSFT",
    "VisionText",
    "if_sample",
    "sample_path",
]
