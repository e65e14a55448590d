"""A tiny agent, whose tool can kill its process."""

from tests.agents import EVERY_TURN_CALLS, TOOL_TEMPLATE
from trainer import config

with config.imports():
    from tests import killing_tool, rl_runs


def get_config():
    cfg = config.load("grpo")
    data = {"batch_size": 3, "num_generations": 4, "max_length": 64, "max_new_tokens": 60, "max_turn_tokens": 4}
    data |= {"tools": [killing_tool.echo], "rewards": {"even": rl_runs.even}, "microbatch_tokens": 256}
    for name, value in (data | {"chat_template": TOOL_TEMPLATE, "response_template": EVERY_TURN_CALLS}).items():
        cfg.train_ds[name] = value
    cfg.num_train_steps, cfg.log_metrics_every, cfg.checkpointer.save_interval_steps = 6, 1, 1
    cfg.schedules.learning_rate.peak = 3e-3
    return cfg
