"""Linen modules that read and write Hugging Face checkpoints."""

from trainer.hf.loading import FromPretrained
from trainer.hf.weight_names import WeightNames
from trainer.models.conv_net import ConvNet
from trainer.models.decoder.model import Decoder, DecoderOutput
from trainer.models.decoder.reward import RewardModel, RewardOutput
from trainer.models.decoder.stack import DecoderStack
from trainer.models.encoder.embedder import Embedder
from trainer.models.encoder.heads import SequenceClassifier, SpanPredictor, TokenClassifier
from trainer.models.encoder.images import ImageClassifier
from trainer.models.layers.vocabulary import LazyLogits
from trainer.models.nnx import Nnx
from trainer.models.pretrained import Pretrained
from trainer.models.t5 import T5
from trainer.models.vlm.model import VisionLanguageModel, VisionRewardModel
from trainer.sampling.sampler import Completion, Sampler, generate
from trainer.sampling.settings import SamplingSettings
from trainer.tokens.batch import TokenBatch
from trainer.tokens.spec import TokenSpec

__all__ = [
    "T5",
    "Completion",
    "ConvNet",
    "Decoder",
    "DecoderOutput",
    "DecoderStack",
    "Embedder",
    "FromPretrained",
    "ImageClassifier",
    "LazyLogits",
    "Nnx",
    "Pretrained",
    "RewardModel",
    "RewardOutput",
    "Sampler",
    "SamplingSettings",
    "SequenceClassifier",
    "SpanPredictor",
    "TokenBatch",
    "TokenClassifier",
    "TokenSpec",
    "VisionLanguageModel",
    "VisionRewardModel",
    "WeightNames",
    "generate",
]
