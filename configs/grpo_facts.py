"""A demonstration of GRPO. In 20 updates, a small model learns to answer with the one fact that a question asks for.

python -m trainer.main --cfg=configs/grpo_facts.py
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("grpo")
    cfg.train_ds.num_generations = 8
    cfg.train_ds.max_new_tokens = 8
    cfg.eval_ds.share = 0.2
    cfg.evals = {"eval": trainer.rl.RewardEvaluator(every=5, at_start=True, num_generations=4)}
    cfg.schedules.learning_rate = trainer.schedules.WarmupDecay(peak=2e-5, total_steps=cfg.ref.num_train_steps)
    return cfg
