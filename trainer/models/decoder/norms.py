"""The norm that an architecture uses."""

import flax.linen as nn

from trainer.models.decoder.architecture import Architecture
from trainer.models.layers import LayerNorm, RMSNorm


def norm(architecture: Architecture, name: str) -> nn.Module:
    if architecture.layer_norm:
        return LayerNorm(architecture.epsilon, name=name)
    return RMSNorm(architecture.epsilon, architecture.norm_offset, name=name)
