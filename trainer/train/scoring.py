"""Runs other weights than a run's own on its data, so that an export can be compared with what was trained."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np

from trainer.core.context import FROZEN
from trainer.core.trees import Tree
from trainer.data.dataset import Dataset
from trainer.errors import DataError
from trainer.runs.quantization_gap import scores_in
from trainer.train.current_model import StepModel
from trainer.train.experiment import Experiment
from trainer.train.sharding import ShardingStrategy, sharding_for_inference
from trainer.train.state import TrainState


@dataclasses.dataclass(frozen=True)
class StepScoring:
    """Implements `trainer.runs.quantization_gap.Scoring`. It reads and compiles nothing until it is used.

    Attributes:
        collections: The model's variables that are not parameters.
    """

    trainer: Experiment
    collections: Mapping[str, Tree]

    @property
    def shards(self) -> int:
        return self._sharding.batch_shards

    def data(self) -> tuple[str, Dataset]:
        datasets = self.trainer.datasets
        if not datasets.by_split:
            raise DataError("the run has a feed of its own and no pipeline.")
        return next(iter((datasets.evals or datasets.by_split).items()))

    def apply(self, params: Tree, microbatch: Tree) -> dict[str, np.ndarray]:
        state = TrainState(jax.numpy.int32(0), {}, {**self.collections, FROZEN: params}, opt_state=None)
        return self._model.apply(scores_in, jax.device_put(state, self._sharding.of_state(state)), microbatch)

    @functools.cached_property
    def _sharding(self) -> ShardingStrategy:
        """Weights come from the host while the model runs, which JAX allows on no mesh that has `tp` among others."""
        return sharding_for_inference(self.trainer.trainstep.sharding)

    @functools.cached_property
    def _model(self) -> StepModel:
        return StepModel(dataclasses.replace(self.trainer.trainstep, sharding=self._sharding))
