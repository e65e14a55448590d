"""Finds out whether all that reads a batch can take rows that are trees."""

from collections.abc import Mapping
from typing import Any

from trainer.core.subclassing import takes_trees
from trainer.data.dataset import Dataset
from trainer.data.feed import Batch
from trainer.data.pipeline import Pipeline
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError
from trainer.models.binding import BoundModel
from trainer.models.hooks import ModelHooks
from trainer.train.auxiliaries import Auxiliaries, looks_at_microbatch
from trainer.train.runner import StepRunner


def sharing_for(
    model: StepRunner, field: str, pipeline: object, dataset: Dataset | None = None, aux: Auxiliaries | None = None
) -> Sharing:
    """What the step of `model` allows for the batches of a pipeline or a feed.

    Args:
        model: Its step is asked, and its trained and frozen models.
        field: Where the config has the pipeline.
        pipeline: It is asked too, since it may change the batches that it makes.
        dataset: The pipeline's examples, if its model columns are computed.
        aux: The losses, metrics and summaries, if any are computed.
    """
    if not getattr(pipeline, "takes_trees", False):
        return Sharing(obstacle=field)
    step = model.trainstep
    modules = {f"frozen_models.{name}": frozen.module(step.model) for name, frozen in step._frozen.models.items()}
    readers = {"trainstep": step, **({} if aux is None else _readers_among(aux))}
    if dataset is not None and isinstance(pipeline, Pipeline):
        for name, column in pipeline.columns_to_compute(dataset, model).items():
            readers[f"{field}.model_columns.{name}"] = column
            modules[f"the model of {name}"] = model.replaced_by(column.model).module
    modules = {"model": step.model, **modules}
    obstacle = next((name for name, reader in (modules | readers).items() if not takes_trees(reader)), None)
    hooks = [module for module in modules.values() if isinstance(module, ModelHooks)]
    return Sharing(obstacle, tuple(sorted({length for module in hooks for length in module.length_switches()})))


def check_switches(model: BoundModel, sharing: Sharing) -> None:
    """The parts of a user's module are found only after the first batch is made, so it must speak for them."""
    for part in model.parts:
        if sharing.obstacle is None and (missed := set(part.module.length_switches()) - set(sharing.length_switches)):
            raise ConfigError(
                f"the model takes trees, but {part.name} changes beyond a length of {min(missed):,} tokens. "
                "Let the model inherit from trainer.ModelHooks, and return that length from `length_switches`."
            )


def describe_sharing(batch: Batch, sharing: Sharing) -> str:
    """What trees save in an update like this one, or would save."""
    tokens, computed, distinct = batch.tokens, batch.computed_tokens, batch.distinct_tokens or batch.tokens
    line = f"An update's examples have about {tokens:,} tokens, and share {1 - distinct / tokens:.0%} of them"
    if sharing.obstacle is not None and distinct < tokens:
        return f"{line}. All are computed, since {sharing.obstacle} doesn't say that it `takes_trees`."
    return f"{line}; {computed:,} are computed."


def _readers_among(aux: Auxiliaries) -> Mapping[str, object]:
    groups: dict[str, Mapping[str, Any]] = {
        "losses": aux.all_losses,
        "metrics": aux.metrics,
        "summaries": aux.summaries,
    }
    return {
        f"{aux.field_prefix}{group}.{name}": item
        for group, items in groups.items()
        for name, item in items.items()
        if looks_at_microbatch(item)
    }
