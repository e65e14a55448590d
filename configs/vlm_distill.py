"""Distillation of a vision-language model, on the data's answers about images or on its own.

python -m trainer.main --cfg=configs/vlm_distill.py --cfg.train_ds.path=questions.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("distill")
    cfg.model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg.train_losses.distill.teacher = "HuggingFaceTB/SmolVLM-500M-Instruct"
    cfg.train_ds.path = trainer.data.sample_path("shape_questions.parquet")
    cfg.train_ds.max_length = 4096
    cfg.train_ds.max_pixels = trainer.data.if_sample(cfg.ref.train_ds.path, 512 * 512)
    cfg.eval_ds.share = 0.15
    return cfg
