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
    cfg.train_ds.max_length = 4096

    # The sample is a demonstration of a few minutes. Other data gets the settings of `grpo`.
    path = cfg.ref.train_ds.path
    cfg.train_ds.max_pixels = trainer.data.if_sample(path, 256 * 256)
    cfg.train_ds.max_new_tokens = trainer.data.if_sample(path, 16, otherwise=512)
    cfg.schedules.learning_rate.peak = trainer.data.if_sample(path, 1e-5, otherwise=1e-6)
    cfg.eval_ds.share = trainer.data.if_sample(path, 0.2, otherwise=0.05)
    cfg.evals.eval.every = trainer.data.if_sample(path, 10, otherwise=100)
    cfg.evals.eval.num_generations = trainer.data.if_sample(path, 4, otherwise=1)
    return cfg
