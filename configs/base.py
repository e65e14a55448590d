"""What the shipped configs share. Start one of your own with `config.load("base")`."""

from trainer import config

with config.imports():
    import optax

    import trainer


def get_config():
    """A trainer with no model, data or loss yet: AdamW after clipping to norm 1, with warm-up and cosine decay."""
    cfg = trainer.Trainer()
    cfg.num_epochs = 1
    cfg.eval_ds = trainer.data.HeldOut()
    cfg.schedules = {"learning_rate": trainer.schedules.WarmupDecay(peak=1e-4, total_steps=cfg.ref.num_train_steps)}
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.0),
    )
    cfg.log_metrics_every = 1
    cfg.checkpointer = trainer.checkpoints.Checkpointer(save_interval_steps=100)
    return cfg
