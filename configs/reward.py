"""A reward model: a decoder with a scalar head, trained on preference pairs by the Bradley-Terry loss."""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("dpo")
    cfg.model = trainer.models.RewardModel(pretrained=cfg.model.pretrained)
    cfg.train_losses = {"reward": trainer.losses.BradleyTerry()}
    cfg.schedules.learning_rate.peak = 2e-5
    cfg.num_epochs = 1
    return cfg
