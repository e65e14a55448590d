"""Models that a run computes with and never trains, such as a teacher or a reference."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

from trainer.checkpoints.init_transform import InitTransform
from trainer.errors import ConfigError
from trainer.losses.base import Loss
from trainer.models.pretrained import Pretrained
from trainer.models.protocol import AnyModel

__all__ = ["FrozenModel"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenModel:
    """A model whose weights never change. It runs in evaluation mode, on the same batches as the trained model.

    There are two ways to use one. In `Trainer.frozen_models` it runs in every step, and losses read its output at the
    key `frozen_preds.NAME`; its weights are saved once, not in each checkpoint. In a `trainer.data.ModelColumn` it
    runs once for each example, and the results become a column of the data.

    Attributes:
        model: A module, or the name of a checkpoint to load into a model like the trained one. By default it is the
            trained model as it was before the first update.
        init_transform: Loads its weights, as `trainer.checkpoints.FromRun` does from an earlier run.

    Example:
        >>> reference = trainer.FrozenModel()
        >>> teacher = trainer.FrozenModel(model="HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> reference.is_initial_model, teacher.is_initial_model
        (True, False)
    """

    model: AnyModel | str | None = None
    init_transform: InitTransform | None = None

    @classmethod
    def of(cls, value: "Self | AnyModel | str | None") -> Self:
        """Returns `value` if it is a frozen model, and otherwise one whose `model` is `value`."""
        return value if isinstance(value, cls) else cls(model=value)  # type: ignore[arg-type]

    @property
    def is_initial_model(self) -> bool:
        """Whether it is the trained model as it was before the first update."""
        return self.model is None and self.init_transform is None

    def module(self, trained: AnyModel) -> AnyModel:
        """Returns the module to run, in a run that trains the module `trained`."""
        if not isinstance(self.model, str):
            return trained if self.model is None else self.model
        if isinstance(trained, Pretrained):
            return trained.with_checkpoint(self.model)
        if not hasattr(trained, "pretrained"):
            raise ConfigError(f"{type(trained).__name__} loads no checkpoint by name: give a module instead.")
        return trained.clone(pretrained=self.model)  # type: ignore[union-attr]


def with_those_of_losses(given: Mapping[str, FrozenModel], losses: Iterable[Loss]) -> dict[str, FrozenModel]:
    """The frozen models that are `given`, and those that the losses ask for under other names."""
    models = {name: FrozenModel.of(model) for name, model in given.items()}
    for loss in losses:
        for name, model in loss.frozen_models().items():
            asked = FrozenModel.of(model)
            if name not in given and models.setdefault(name, asked) != asked:
                raise ConfigError(f"two losses ask for different frozen models under the name {name!r}.")
    return models
