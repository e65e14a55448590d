"""Whether a logged value is better when it is low or when it is high."""

import re
from typing import Literal

from trainer.errors import ConfigError

Mode = Literal["min", "max"]

_BETTER_LOW = {"loss", "error", "perplexity", "nll", "mae", "mse", "rmse", "cer", "wer"}
_BETTER_HIGH = {
    *("accuracy", "acc", "f1", "precision", "recall", "auc", "exact", "match", "mrr", "ndcg"),
    *("reward", "margin", "pearson", "spearman", "correlation", "bleu", "rouge"),
}
_OF_LM_EVAL: dict[str, Mode] = {"acc_norm": "max", "acc_bytes": "max", "mcc": "max", "bits_per_byte": "min"}


def mode_of(metric: str, field: str) -> Mode:
    """Goes by the last word of a name such as `eval/metrics/accuracy`. If that does not tell, it asks for `field`."""
    if mode := _OF_LM_EVAL.get(metric.rpartition("/")[2]):
        return mode
    last_word = re.split(r"[\W_]", metric.lower())[-1]
    if "losses" in metric.split("/")[:2] or last_word in _BETTER_LOW:
        return "min"
    if last_word in _BETTER_HIGH:
        return "max"
    raise ConfigError(f"the name {metric} does not tell whether low or high is better. Set {field} to min or max.")
