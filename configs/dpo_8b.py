"""DPO of an 8B model on several accelerators. To see what it needs, from any machine:

python -m trainer.main --cfg=configs/dpo_8b.py --check --devices=8 --chip=h100 --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config


def get_config():
    cfg = config.load("dpo")
    cfg.model.pretrained = "Qwen/Qwen3-8B"
    cfg.num_epochs = 1
    cfg.precision = "bfloat16"
    cfg.train_ds.batch_size = 128
    cfg.train_ds.max_length = 2048
    cfg.train_ds.microbatch_tokens = 4096
    cfg.schedules.learning_rate.peak = 5e-7
    return cfg
