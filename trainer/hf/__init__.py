"""Finds, reads and writes Hugging Face checkpoints."""
