"""Where a run's numbers and summaries go."""

from trainer.writers.base import Writer
from trainer.writers.tensorboard import TensorBoard

__all__ = ["TensorBoard", "Writer"]
