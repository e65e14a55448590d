"""DPO with the decoder inside a module of the user's."""

from trainer import config

with config.imports():
    from tests.models.test_parts import AsField


def get_config():
    cfg = config.load("dpo")
    cfg.model = AsField(lm=cfg.model)
    cfg.train_ds.tokenizer = cfg.ref.model.lm.pretrained
    return cfg
