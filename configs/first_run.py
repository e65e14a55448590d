"""A few minutes of DPO on the built-in sample, ending with an answer from before and after. `make run` runs it."""

from trainer import config


def get_config():
    cfg = config.load("dpo")
    cfg.num_train_steps = 8
    cfg.schedules.learning_rate.peak = 3e-5  # Far above a real run's rate, so that so few updates change an answer.
    cfg.evals["eval"].at_start = True
    answers = cfg.evals["eval"].summaries["answers"]
    answers.prompts = ["My plant is dying."]
    answers.max_new_tokens = 24
    return cfg
