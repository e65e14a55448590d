"""GRPO of a vision-language model, with rewards for the column `answer`. On the built-in sample, it learns to count.

python -m trainer.main --cfg=configs/vlm_grpo.py --cfg.train_ds.path=questions.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("grpo")
    cfg.model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg.train_ds.path = trainer.data.sample_path("shape_counts.parquet")
    cfg.train_ds.max_pixels = trainer.data.if_sample(cfg.ref.train_ds.path, 256 * 256)
    cfg.train_ds.max_length = 4096
    cfg.train_ds.max_new_tokens = 16
    cfg.eval_ds.share = 0.2
    cfg.evals = {"eval": trainer.rl.RewardEvaluator(every=10, at_start=True, num_generations=4)}
    cfg.schedules.learning_rate.peak = 1e-5
    return cfg
