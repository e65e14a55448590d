"""Config-driven training for JAX. Everything public is named here or in a subpackage's `__init__`."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.system.runtime import avoid_cpu_miscompilation, leave_compilers_unloaded

avoid_cpu_miscompilation()
leave_compilers_unloaded()

if TYPE_CHECKING:
    from trainer import (
        checkpoints,
        config,
        data,
        errors,
        losses,
        metrics,
        models,
        optim,
        rl,
        schedules,
        summaries,
        writers,
    )
    from trainer.core.context import Context
    from trainer.core.keys import Key
    from trainer.core.microbatches import Microbatches
    from trainer.generation.evaluator import GenerationEvaluator
    from trainer.models.frozen import FrozenModel
    from trainer.models.hooks import ModelHooks
    from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState
    from trainer.train.callbacks import Callback
    from trainer.train.evaluator import Evaluator
    from trainer.train.guard import DynamicLossScale, StaticLossScale
    from trainer.train.rng import RngStream, RngStreams
    from trainer.train.sharding import ShardingStrategy
    from trainer.train.state import TrainState
    from trainer.train.step import TrainStep
    from trainer.train.trainer import Trainer

__all__ = [
    "Auxiliaries",
    "AuxiliariesState",
    "Callback",
    "Context",
    "DynamicLossScale",
    "Evaluator",
    "FrozenModel",
    "GenerationEvaluator",
    "Key",
    "Microbatches",
    "ModelHooks",
    "RngStream",
    "RngStreams",
    "ShardingStrategy",
    "StaticLossScale",
    "TrainState",
    "TrainStep",
    "Trainer",
    "checkpoints",
    "config",
    "data",
    "errors",
    "losses",
    "metrics",
    "models",
    "optim",
    "rl",
    "schedules",
    "summaries",
    "writers",
]

# Names are imported on first use, so that `import trainer` does not wait for JAX.
_HOMES = {
    "Auxiliaries": "train.auxiliaries",
    "AuxiliariesState": "train.auxiliaries",
    "Callback": "train.callbacks",
    "Context": "core.context",
    "DynamicLossScale": "train.guard",
    "Evaluator": "train.evaluator",
    "GenerationEvaluator": "generation.evaluator",
    "FrozenModel": "models.frozen",
    "Key": "core.keys",
    "Microbatches": "core.microbatches",
    "ModelHooks": "models.hooks",
    "RngStream": "train.rng",
    "RngStreams": "train.rng",
    "ShardingStrategy": "train.sharding",
    "StaticLossScale": "train.guard",
    "TrainState": "train.state",
    "TrainStep": "train.step",
    "Trainer": "train.trainer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"trainer.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"trainer.{name}")
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
