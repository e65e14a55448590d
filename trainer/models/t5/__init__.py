"""The T5 family of encoder-decoders."""

from trainer.models.t5.model import T5

__all__ = ["T5"]
