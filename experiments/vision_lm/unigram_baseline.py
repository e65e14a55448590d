"""The held-out losses of a model that knows only how often each token occurs in the training examples.

Give it a run's overrides: python experiments/vision_lm/unigram_baseline.py train_ds.path=photos/

It is told whether a token is text or image, which the trained model has to work out.
"""

import sys
from collections.abc import Sequence

import numpy as np

from trainer import config
from trainer.data import Dataset

_PSEUDO_COUNTS = (0.001, 0.01, 0.1, 1.0, 10.0)


def targets(dataset: Dataset, *, of_images: bool) -> list[np.ndarray]:
    examples = (dataset.examples[number].tokens for number in dataset.numbers)
    return [t["labels"][(t["labels"] >= 0) & (t["label_vision_mask"] == of_images)] for t in examples]


def unigram_loss(train: Sequence[np.ndarray], held_out: Sequence[np.ndarray]) -> float:
    """The mean over examples of each one's mean loss, under the smoothing that suits the held-out examples best."""
    vocabulary = np.unique(np.concatenate([*train, *held_out]))
    counts = np.bincount(np.concatenate(train), minlength=vocabulary[-1] + 1)

    def loss(pseudo_count: float) -> float:
        surprise = -np.log((counts + pseudo_count) / (counts.sum() + pseudo_count * len(vocabulary)))
        return float(np.mean([surprise[ids].mean() if len(ids) else 0 for ids in held_out]))

    return min(map(loss, _PSEUDO_COUNTS))


def baselines(train: Dataset, held_out: Dataset) -> dict[str, float]:
    return {
        name: unigram_loss(targets(train, of_images=of_images), targets(held_out, of_images=of_images))
        for name, of_images in (("text_loss", False), ("vision_loss", True))
    }


if __name__ == "__main__":
    overrides = [argument.removeprefix("--cfg.") for argument in sys.argv[1:]]
    datasets = config.build(config.override(config.load("vision_lm"), overrides)).datasets
    for name, value in baselines(datasets.train, datasets.evals["eval"]).items():
        print(f"{name}: {value:.4f}")
