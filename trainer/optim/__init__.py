"""Optimizers that treat parameters differently by their paths. Each is an ordinary optax transformation.

Patterns are those of `Trainer.freeze`: shell-style, over dotted paths, and covering everything below what they match.
Where several match a parameter, the longest wins, so `"*"` stands for all the rest.
"""

from trainer.optim.optimizers import adamw, adamw_8bit, muon, partition, scale_head

__all__ = ["adamw", "adamw_8bit", "muon", "partition", "scale_head"]
