"""Training and evaluation that sample from the model."""
