"""What a model may tell the trainer beyond its forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from trainer.checkpoints.init_transform import InitTransform
from trainer.core.trees import Tree
from trainer.losses.base import Loss

__all__ = ["ModelHooks"]

INITIAL_WEIGHTS = "initial weights"


class ModelHooks:
    """A mixin for linen modules. Any module trains without it: it then gets these defaults."""

    def extend_params(self, params: Tree, key: jax.Array) -> Tree:
        """Adds parameters, such as adapters, to the freshly initialized ones. Runs under `jit`."""
        return params

    def initial_weights(self) -> InitTransform:
        """Loads the model's own weights. Runs before the trainer's `init_transform`."""
        return InitTransform()

    def fingerprints(self) -> Mapping[str, str]:
        """Hashes of what the model takes from outside its config, such as `"labels"`, so that a change is noticed."""
        return {}

    def is_frozen(self, path: str) -> bool:
        """Whether the parameter at this dotted path stays as it is."""
        return False

    def is_exact_in(self, path: str, dtype: str) -> bool:
        """Whether `initial_weights` gives this parameter only values that a 16-bit type holds exactly."""
        return False

    def check_pipeline(self, pipeline: Any) -> None:
        """Raises a `ConfigError` if the pipeline can give examples that the model can't take."""

    def own_losses(self) -> Mapping[str, Loss]:
        """Losses that belong to the architecture. One of the same name in `train_losses` replaces them."""
        return {}

    def sharding_rules(self) -> Sequence[tuple[str, Any]]:
        """Pairs of a path pattern and a `PartitionSpec` over the parameter's last axes. The first match counts."""
        return ()

    def has_independent_rows(self) -> bool:
        """Whether any rows of a microbatch are a microbatch too. If so, `dp` sums gradients only once an update."""
        return False

    def describe_choices(self, microbatch: Tree, dtype: str) -> Sequence[str]:
        """What the model chooses for the device on microbatches of these shapes, such as a kernel, for the log."""
        return ()

    def run_time_work(self, microbatch: Tree) -> Mapping[str, float]:
        """What a compiled program does not show, for the busiest device on a microbatch of NumPy arrays.

        By the name of its scope, that is the trips of a loop, or the FLOPs of one call of a kernel.
        """
        return {}

    def training_flops(self, microbatch: Tree) -> float:
        """The arithmetic that training on a microbatch of NumPy arrays needs at least, or 0 if that is not known."""
        return 0

    def export(self, params: Tree, folder: epath.Path, *, dtype: str | None = None) -> None:
        """Writes all parameters, frozen ones too, in the model's own format. By default nothing is written.

        Every process calls it. `folder` already holds the pipeline's files, such as its tokenizer.
        """

    def keep_for_export(self, folder: epath.Path) -> None:
        """Copies what `export` reads from outside the run into a local folder, which the run keeps."""

    def export_bytes(self, shapes: Tree) -> int:
        """What `export` needs on each device beside the parameters, given their shapes with shardings. 0 if unknown."""
        return 0


def hooks_of(model: Any) -> ModelHooks:
    return model if isinstance(model, ModelHooks) else ModelHooks()
