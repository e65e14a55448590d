"""How β changes a short DPO run. README.md has the command and the finding."""

from trainer import config


def get_config():
    cfg = config.load("dpo")
    cfg.num_train_steps = 12
    cfg.schedules["learning_rate"] = 5e-6
    return cfg


def sweep():
    return {"train_losses.dpo.beta": [0.03, 0.3, 3.0]}
