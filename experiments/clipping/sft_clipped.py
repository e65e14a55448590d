"""SFT with each example's gradient clipped.

python -m trainer.main --cfg=experiments/clipping/sft_clipped.py --cfg.trainstep.max_norm=5
"""

from trainer import config

with config.imports():
    from clipped_step import ClippedStep


def get_config():
    cfg = config.load("sft")
    cfg.trainstep = ClippedStep()
    cfg.train_ds.microbatch_tokens = 128  # Each example costs a pass over its whole row.
    return cfg
