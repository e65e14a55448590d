"""DPO with LoRA on a base model that is held in 4 bits. To see what an 8B model needs on a small card:

python -m trainer.main --cfg=configs/qlora.py --check --chip=l4 --cfg.model.pretrained=Qwen/Qwen3-8B \
  --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config


def get_config():
    cfg = config.load("dpo")
    cfg.model.lora_rank = 16
    cfg.model.quantize = "nf4"
    cfg.model.remat = True
    cfg.train_ds.max_length = 2048
    cfg.schedules.learning_rate.peak = 5e-5
    return cfg
