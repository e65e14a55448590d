"""The parts that models are built from. Their parameters have the shapes of Hugging Face checkpoints."""

from trainer.models.kernels.plain_attention import dense_attention
from trainer.models.layers.basic import Embed, LayerNorm, Linear, RMSNorm, activation, parameter
from trainer.models.layers.scan import stacked

__all__ = ["Embed", "LayerNorm", "Linear", "RMSNorm", "activation", "dense_attention", "parameter", "stacked"]
