"""KTO of a vision-language model, on answers about images with a boolean `label`, or on preference pairs.

python -m trainer.main --cfg=configs/vlm_kto.py --cfg.train_ds.path=feedback.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("kto")
    cfg.model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg.train_ds.path = trainer.data.sample_path("shape_questions.parquet")
    cfg.train_ds.max_length = 4096
    cfg.train_ds.max_pixels = trainer.data.if_sample(cfg.ref.train_ds.path, 512 * 512)
    cfg.eval_ds.share = 0.15
    return cfg
