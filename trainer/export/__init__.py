"""Writes a trained model for other programs. Start at `pretrained.py`, where a model's tensors go to a writer."""
