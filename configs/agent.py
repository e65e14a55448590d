"""An agent, trained with GRPO over several turns. A small model learns to ask for a file, and to answer from it.

python -m trainer.main --cfg=configs/agent.py
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("grpo")
    cfg.train_ds.path = trainer.data.sample_path("cases.jsonl")
    cfg.train_ds.step_environment = trainer.rl.Archive
    cfg.train_ds.rewards = {}
    cfg.train_ds.batch_size = 4
    cfg.train_ds.max_length = 128
    cfg.train_ds.max_new_tokens = 80
    cfg.train_ds.max_turn_tokens = 8
    cfg.train_ds.max_turns = 3
    cfg.eval_ds.share = 0.25
    cfg.evals = {"eval": trainer.rl.RewardEvaluator(every=10, at_start=True, num_generations=4)}
    cfg.schedules.learning_rate = trainer.schedules.WarmupDecay(peak=2e-5, total_steps=cfg.ref.num_train_steps)
    return cfg
