"""The toy regression with an NNX model."""

import pathlib

from trainer import config

with config.imports():
    import trainer
    from tests.models.test_nnx import Net


def get_config():
    cfg = config.load(pathlib.Path(__file__).with_name("toy_config.py"))
    cfg.model = trainer.models.Nnx(Net, width=4)
    return cfg
