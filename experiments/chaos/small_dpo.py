"""A DPO run that is mostly saving, evaluating and scoring, on a small new model."""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("dpo")
    cfg.model = trainer.models.Decoder(width=32, depth=1, heads=2)
    cfg.train_ds.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    cfg.train_ds.batch_size = 2
    cfg.train_ds.max_length = 96
    cfg.train_ds.microbatch_tokens = 32
    cfg.schedules["learning_rate"] = 1e-3
    cfg.evals["eval"].every = 6
    cfg.checkpointer.save_interval_steps = 4
    return cfg
