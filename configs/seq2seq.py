"""Supervised fine-tuning of an encoder-decoder, T5 or Flan-T5, on prompts and their completions.

python -m trainer.main --cfg=configs/seq2seq.py --cfg.train_ds.path=summaries.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("sft")
    cfg.model = trainer.models.T5(pretrained="google/flan-t5-small")
    cfg.train_ds = trainer.data.Seq2Seq(
        path=trainer.data.sample_path("instructions.jsonl"),
        batch_size=8,
        microbatch_tokens=512,  # T5's attention is dense, so its cost for each token grows with the row.
    )
    cfg.schedules.learning_rate.peak = 3e-4
    return cfg
