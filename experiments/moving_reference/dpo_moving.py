"""DPO against a slowly moving reference.

python -m trainer.main --cfg=experiments/moving_reference/dpo_moving.py --cfg.trainstep.rate=0.1
"""

from trainer import config

with config.imports():
    from moving_reference import MovingReferenceStep


def get_config():
    cfg = config.load("dpo")
    cfg.trainstep = MovingReferenceStep()
    cfg.train_losses["dpo"].reference = "interms.reference"  # Nothing reads the data's column, so none is scored.
    return cfg
