"""A reward model for answers about images, trained on preference pairs by the Bradley-Terry loss.

python -m trainer.main --cfg=configs/vlm_reward.py --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("vlm_dpo")
    cfg.model = trainer.models.VisionRewardModel(pretrained=cfg.model.pretrained)
    cfg.train_losses = {"reward": trainer.losses.BradleyTerry()}
    cfg.schedules.learning_rate.peak = 2e-5
    return cfg
