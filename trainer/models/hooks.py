"""What a model may tell the trainer beyond its forward pass.

There are three small interfaces, whose methods have defaults that do nothing. `binding.py` combines each of them over
the parts of a model.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core.trees import Arrays, Params
from trainer.losses.base import Loss

__all__ = ["ModelHooks"]

INITIAL_WEIGHTS = "initial weights"


class WeightHooks:
    """Which weights a model starts with, which of them are trained, and how they are held."""

    def extend_params(self, params: Params, key: jax.Array) -> Params:
        """Returns the freshly initialized `params` with more added, such as adapters. It runs under `jit`."""
        return params

    def training_params(self, params: Params, key: jax.Array) -> Params:
        """Returns the parameters for one training pass, frozen ones included. `key` is new for each microbatch."""
        return params

    def initial_weights(self) -> InitTransform:
        """Returns a transform that loads the model's own weights. It runs before the trainer's `init_transform`."""
        return InitTransform()

    def fingerprints(self) -> Mapping[str, str]:
        """Returns a hash of each thing that the model takes from outside its config, so that a change is noticed."""
        return {}

    def is_frozen(self, path: str) -> bool:
        """Returns whether the parameter at this dotted path is left out of training."""
        return False

    def is_exact_in(self, path: str, dtype: str) -> bool:
        """Returns whether the 16-bit type `dtype` holds the initial values of this parameter exactly."""
        return False

    def sharding_rules(self) -> Sequence[tuple[str, jax.P]]:
        """Returns pairs of a path pattern and a `PartitionSpec` over a parameter's last axes. The first match wins."""
        return ()


class ExportHooks:
    """How a model is written in a format of its own."""

    def has_export(self) -> bool:
        """Returns whether `export` writes anything. By default it does if a subclass overrides it."""
        return type(self).export is not ExportHooks.export

    def export(self, params: Params, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes the model in its own format. Every process calls it.

        Args:
            params: All parameters, including the frozen ones.
            folder: Where to write. It already holds the pipeline's files, such as its tokenizer.
            dtype: The type to store the weights in, or None to let the model choose.
        """

    def keep_for_export(self, folder: epath.Path) -> None:
        """Copies the files that `export` reads from outside the run into a local folder, which the run keeps."""

    def export_bytes(self, shapes: Params) -> int:
        """Returns the extra memory that `export` needs on each device for parameters of these shapes, or 0."""
        return 0


class CostHooks:
    """What a microbatch costs. Only the outermost module is asked, since a submodule may see other rows."""

    def has_independent_rows(self) -> bool:
        """Returns whether the model never mixes the rows of a microbatch.

        If so, replicas along `dp` sum their gradients once for each update, and not once for each microbatch.
        """
        return False

    def describe_choices(self, microbatch: Arrays, dtype: str) -> Sequence[str]:
        """Returns, for the log, what the model chooses for microbatches of these shapes, such as a kernel."""
        return ()

    def training_flops(self, microbatch: Arrays) -> float:
        """Returns the FLOPs that training needs for a microbatch of NumPy arrays, or 0 if that is unknown."""
        return 0


class ModelHooks(WeightHooks, ExportHooks, CostHooks):
    """A mixin through which a module loads its own weights, freezes some, adds losses, and exports itself.

    Any module trains without it. The hooks of a linen submodule count too, wherever it is made: each one sees its own
    parameters, under paths that start at that submodule.

    Example:
        >>> import flax.linen as nn
        >>> class Probe(trainer.ModelHooks, nn.Module):
        ...     def is_frozen(self, path):
        ...         return not path.startswith("head.")
        >>> Probe().is_frozen("body.kernel")
        True
    """

    def for_pipeline(self, pipeline: object) -> Self:
        """Returns the module to train on this pipeline: itself, or a copy with the fields that the pipeline decides.

        Only the outermost module is asked, when the `Trainer` is made.
        """
        return self

    def own_losses(self) -> Mapping[str, Loss]:
        """Returns the losses that belong to the architecture. A loss of the same name in `train_losses` wins."""
        return {}

    def length_switches(self) -> Sequence[int]:
        """Returns the lengths beyond which it computes a sequence's first tokens differently, as `longrope` does.

        In a tree, sequences on different sides of one share no tokens. Only the outermost module is asked.
        """
        return ()

    def check_pipeline(self, pipeline: Any) -> None:
        """Raises a `ConfigError` if the pipeline can give examples that the model can't take."""

    def check_as_frozen(self, pipeline: Any) -> None:
        """Like `check_pipeline`, which it calls by default, but for a model that is run and never trained."""
        self.check_pipeline(pipeline)

    def check_microbatch(self, microbatch: Arrays) -> None:
        """Raises a `DataError` if the model can't take a microbatch of a stream, whose data was not checked in full."""
