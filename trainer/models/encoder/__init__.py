"""BERT-family encoders and their task heads."""
