"""The toy regression as a config, for tests of the real command."""

from trainer import config

with config.imports():
    import optax

    import trainer
    from tests import toy


def get_config():
    cfg = trainer.Trainer(model=toy.Mlp(), optimizer=optax.adam(0.05), num_train_steps=10, log_metrics_every=1)
    cfg.train_ds = trainer.data.InMemory(data=toy.arrays(), batch_size=6)
    cfg.eval_ds = trainer.data.InMemory(data=toy.arrays(7, seed=1), batch_size=3)
    cfg.train_losses = {"fit": toy.fit_loss()}
    return cfg
