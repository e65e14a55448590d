"""BERT-family encoders and their task heads."""

from trainer.models.encoder.heads import SequenceClassifier, SpanPredictor, TokenClassifier

__all__ = ["SequenceClassifier", "SpanPredictor", "TokenClassifier"]
