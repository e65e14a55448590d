"""DPO with sharpness-aware minimization.

python -m trainer.main --cfg=experiments/sam/dpo_sam.py --cfg.trainstep.rho=0.02
"""

from trainer import config

with config.imports():
    from sam_step import SamStep


def get_config():
    cfg = config.load("dpo")
    cfg.trainstep = SamStep()
    return cfg
