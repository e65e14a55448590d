"""Where a run's numbers and summaries go."""

from trainer.writers.base import Writer
from trainer.writers.tensorboard import TensorBoard
from trainer.writers.wandb import WandB

__all__ = ["TensorBoard", "WandB", "Writer"]
