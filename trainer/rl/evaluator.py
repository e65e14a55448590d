"""Evaluates a policy by the rewards that it is trained on."""

import dataclasses
from collections.abc import Sequence

from trainer.core.from_root import from_root
from trainer.core.marks import MayChange
from trainer.errors import ConfigError
from trainer.generation.evaluator import GenerationEvaluator
from trainer.generation.scorer import Scorer
from trainer.rl.pipeline import Rollouts

__all__ = ["RewardEvaluator"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardEvaluator(GenerationEvaluator):
    """A `GenerationEvaluator` that samples as training does, and logs the training rewards under the same names.

    Its `SamplingSettings`, such as `max_new_tokens` and `temperature`, are by default those of `train_ds`.

    Attributes:
        batch_size: The most answers in progress at once. By default it is `train_ds.sampling_batch_size`.
        timeout: The seconds that a function may take. By default it is `train_ds.reward_timeout`.

    Example:
        >>> evals = {"eval": trainer.rl.RewardEvaluator(every=20, at_start=True)}
        >>> checkpointer = trainer.checkpoints.Checkpointer(best_metric="eval/metrics/reward", best_mode="max")
    """

    max_new_tokens: int = from_root("train_ds.max_new_tokens", 512)
    stop: str | Sequence[str] = from_root("train_ds.stop", ())
    temperature: float = from_root("train_ds.temperature", 1.0)
    top_k: int | None = from_root("train_ds.top_k", None)
    top_p: float = from_root("train_ds.top_p", 1.0)
    min_p: float = from_root("train_ds.min_p", 0.0)
    batch_size: MayChange[int | None] = from_root("train_ds.sampling_batch_size", None)
    timeout: MayChange[float | None] = from_root("train_ds.reward_timeout", None)

    def score(self, name: str, scorer: Scorer, *, trial: bool) -> dict[str, float]:
        if not isinstance(self.train_ds, Rollouts):
            raise ConfigError(f"evals.{name}: train_ds has no rewards. Use a GenerationEvaluator with metrics.")
        rewards = self.train_ds._weighted_rewards
        # The feed gives the rewards their trial, so here it only has to name the values.
        values = rewards.metrics(rewards.missing(scorer)) if trial else rewards.score(scorer)[1]
        return {f"metrics/{key}": value for key, value in values.items()} | super().score(name, scorer, trial=trial)
