"""Direct preference optimization of an encoder-decoder: T5 or Flan-T5.

python -m trainer.main --cfg=configs/dpo_seq2seq.py --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("dpo")
    cfg.model = trainer.models.T5(pretrained="google/flan-t5-small")
    cfg.train_ds = trainer.data.Seq2SeqPreference(
        path=trainer.data.sample_path("preferences.jsonl"),
        batch_size=8,
        microbatch_tokens=512,  # T5's attention is dense, so its cost for each token grows with the row.
    )
    cfg.schedules.learning_rate.peak = 1e-4
    cfg.num_epochs = 1
    return cfg
