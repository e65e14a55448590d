"""The model as feeds, model columns, predictors and rewards know it. `train/runner.py` implements it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from etils import epath

from trainer.core.context import Context
from trainer.core.trees import Tree
from trainer.data.sharing import Sharing
from trainer.losses.base import Loss
from trainer.sampling.sampler import Detokenizer, Sampler
from trainer.sampling.settings import SamplingSettings

__all__ = ["Runner"]


class Runner(Protocol):
    """Runs a model outside the train step, on the step's mesh and in its precision.

    It has weights of its own, which it loads when they are first needed. With several hosts, all make the same calls.
    """

    @property
    def module(self) -> object:
        """The model, as the `Trainer` was given it."""

    @property
    def losses(self) -> Mapping[str, Loss]:
        """Every loss that the step minimizes, by name."""

    @property
    def input_keys(self) -> Sequence[str]:
        """The keys that the model reads, such as `"batch.x"`. There are none if it takes the whole batch."""

    @property
    def wanted_keys(self) -> frozenset[str]:
        """Every key that a loss, metric or summary reads."""

    @property
    def step_columns(self) -> Collection[str]:
        """The columns that the step computes itself."""

    @property
    def shards(self) -> int:
        """How many devices a microbatch is split over."""

    @property
    def sharing(self) -> Sharing:
        """Whether the microbatches that are made for it may be trees."""

    @property
    def sampling_options(self) -> Mapping[str, Any]:
        """For a predictor, the keywords that `Trainer.predict` got: `SamplingSettings`, and a `seed`."""

    @property
    def folder(self) -> epath.Path | None:
        """In a launch, where to keep what is computed, if anywhere."""

    @property
    def identity(self) -> str:
        """In a launch, a hash of the initial weights and the precision."""

    def apply(self, microbatch: Tree, key: str | Callable[[Context], Tree] = "preds") -> Tree:
        """Runs the model in evaluation mode. It compiles once for each key and shape, and computes only what is read.

        Args:
            microbatch: NumPy arrays, as the model takes them in training.
            key: The output that is wanted, such as `"preds.logits"`, or a JAX function that reads it from the context.

        Returns:
            That output, as NumPy arrays.
        """

    def sampler(self, tokenizer: Detokenizer, settings: SamplingSettings, batch_size: int | None = None) -> Sampler:
        """Returns a sampler, to be called with weights and prompts. It raises if the model is no language model.

        Args:
            tokenizer: A text pipeline's `loaded_tokenizer`.
            settings: How to sample.
            batch_size: The most completions in progress at once.
        """

    def params(self, microbatch: Tree) -> Tree:
        """Returns all weights, as a sampler takes them. Their shapes are found from any `microbatch` of the model."""

    def at(self, state: Any) -> "Runner":
        """Returns this runner with the weights of a `TrainState`. The two share their compiled programs."""

    def replaced_by(self, model: object) -> "Runner":
        """Returns the runner of a `FrozenModel`, or of what its field `model` takes, for the same microbatches."""

    def beside(self, module: Any, precision: str | None) -> "Runner":
        """Returns the runner of a frozen module with inputs of its own, such as a reward model, on the same mesh.

        Args:
            module: The model. It loads its own weights.
            precision: The type that it is held and computed in, or `None` for the best one for the device.
        """
