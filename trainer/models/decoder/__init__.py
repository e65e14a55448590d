"""Decoder-only language models."""

from trainer.models.decoder.model import Decoder, DecoderOutput

__all__ = ["Decoder", "DecoderOutput"]
