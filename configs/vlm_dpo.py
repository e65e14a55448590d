"""Direct preference optimization of a pretrained vision-language model, on pairs with any number of images.

python -m trainer.main --cfg=configs/vlm_dpo.py --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("dpo")
    cfg.model = trainer.models.VisionLanguageModel(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")
    cfg.train_ds = trainer.data.VisionPreference(path=trainer.data.sample_path("shape_questions.parquet"), batch_size=8)
    cfg.train_ds.max_pixels = trainer.data.if_sample(cfg.ref.train_ds.path, 512 * 512)
    cfg.eval_ds.share = 0.15
    cfg.num_epochs = 1
    return cfg
