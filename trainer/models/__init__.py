"""Linen modules that read and write Hugging Face checkpoints."""

from trainer.models.decoder import Decoder, DecoderOutput
from trainer.models.encoder import SequenceClassifier, SpanPredictor, TokenClassifier
from trainer.models.loading import FromPretrained
from trainer.models.pretrained import Pretrained
from trainer.models.reward import RewardModel, RewardOutput
from trainer.models.sampling import generate
from trainer.models.t5 import T5
from trainer.models.vision_language import VisionLanguageModel
from trainer.models.weight_names import WeightNames

__all__ = [
    "T5",
    "Decoder",
    "DecoderOutput",
    "FromPretrained",
    "Pretrained",
    "RewardModel",
    "RewardOutput",
    "SequenceClassifier",
    "SpanPredictor",
    "TokenClassifier",
    "VisionLanguageModel",
    "WeightNames",
    "generate",
]
