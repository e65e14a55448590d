"""Finds and reads Hugging Face checkpoints."""
