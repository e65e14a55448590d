"""Config-driven training for JAX. Everything public is named here or in a subpackage's `__init__`."""

from etils import epy

from trainer import errors
from trainer.system.runtime import avoid_cpu_miscompilation, leave_compilers_unloaded, read_buckets_without_tensorflow

avoid_cpu_miscompilation()
leave_compilers_unloaded()
read_buckets_without_tensorflow()

# Names are imported on first use, so that `import trainer` does not wait for JAX.
with epy.lazy_api_imports(globals()):
    from trainer import (
        checkpoints,
        config,
        data,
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
    from trainer.data.summing import sum_over_examples, sum_over_microbatches
    from trainer.harness.evaluator import HarnessEvaluator
    from trainer.models.frozen import FrozenModel
    from trainer.models.hooks import ModelHooks
    from trainer.rl.evaluators import GenerationEvaluator
    from trainer.train.auxiliaries import Auxiliaries, AuxiliariesState
    from trainer.train.callbacks import Callback
    from trainer.train.evaluator import ClassifierEvaluator, Evaluator
    from trainer.train.rng import RngStream, RngStreams
    from trainer.train.sharding import ShardingStrategy
    from trainer.train.state import DynamicLossScale, StaticLossScale, TrainState
    from trainer.train.step import TrainStep
    from trainer.train.trainer import Trainer

__all__ = [
    "Auxiliaries",
    "AuxiliariesState",
    "Callback",
    "ClassifierEvaluator",
    "Context",
    "DynamicLossScale",
    "Evaluator",
    "FrozenModel",
    "GenerationEvaluator",
    "HarnessEvaluator",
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
    "sum_over_examples",
    "sum_over_microbatches",
    "summaries",
    "writers",
]
