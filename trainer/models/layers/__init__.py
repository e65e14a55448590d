"""The parts that models are built from. Their parameters have the shapes of Hugging Face checkpoints."""

from trainer.models.layers.basic import Embed, LayerNorm, Linear, RMSNorm, activation, parameter

__all__ = ["Embed", "LayerNorm", "Linear", "RMSNorm", "activation", "parameter"]
