"""Reinforcement learning with GRPO: the model learns from rewards for its own samples.

python -m trainer.main --cfg=configs/grpo.py --cfg.train_ds.path=prompts.jsonl --cfg.train_ds.max_new_tokens=256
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
        num_generations=8,
        max_new_tokens=8,
        rewards={"exact": trainer.rl.exact_match, "f1": trainer.rl.word_f1},
    )
    cfg.eval_ds.share = 0.2
    cfg.train_losses = {"policy": trainer.losses.GRPO()}
    cfg.evals = {"eval": trainer.rl.RewardEvaluator(every=5, at_start=True, num_generations=4)}
    cfg.schedules.learning_rate.peak = 2e-5
    return cfg
