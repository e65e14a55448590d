"""Supervised fine-tuning of a pretrained vision-language model, on rows with any number of images.

python -m trainer.main --cfg=configs/vlm_sft.py --cfg.train_ds.path=questions.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("sft")
    cfg.model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg.train_ds = trainer.data.VisionSFT(path=trainer.data.sample_path("shape_questions.parquet"), batch_size=8)
    cfg.train_ds.max_pixels = trainer.data.if_sample(cfg.ref.train_ds.path, 512 * 512)
    cfg.eval_ds.share = 0.15
    return cfg
