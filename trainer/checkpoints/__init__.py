"""Saving a run's state, and choosing the weights that a run starts from."""

from trainer.checkpoints.checkpointer import Checkpointer
from trainer.checkpoints.from_run import FromRun
from trainer.checkpoints.init_transform import Chain, InitTransform

__all__ = ["Chain", "Checkpointer", "FromRun", "InitTransform"]
