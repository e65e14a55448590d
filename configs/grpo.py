"""Reinforcement learning with GRPO: the model learns from rewards for its own samples. The defaults are TRL's.

python -m trainer.main --cfg=configs/grpo.py --cfg.train_ds.path=prompts.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    cfg.train_ds = trainer.rl.Rollouts(
        path=trainer.data.sample_path("facts.jsonl"),
        batch_size=8,
        rewards={"exact": trainer.rl.exact_match, "f1": trainer.rl.word_f1},
    )
    cfg.train_losses = {"policy": trainer.losses.GRPO()}
    cfg.evals = {"eval": trainer.rl.RewardEvaluator(every=100, at_start=True)}
    cfg.schedules.learning_rate.peak = 1e-6
    cfg.schedules.learning_rate.warmup_share = 0.0
    cfg.schedules.learning_rate.decay = "linear"
    return cfg
