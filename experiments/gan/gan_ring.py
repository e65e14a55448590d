"""A GAN that learns a ring of eight Gaussians.

python -m trainer.main --cfg=experiments/gan/gan_ring.py
"""

from trainer import config

with config.imports():
    import optax
    from gan import Coverage, Gan, GanStep, Verdict, make_ring

    import trainer


def get_config():
    cfg = trainer.Trainer(model=Gan(), trainstep=GanStep(), num_train_steps=3000, log_metrics_every=100)
    cfg.train_ds = trainer.data.InMemory(data=make_ring(10_000, seed=0), batch_size=128)
    cfg.eval_ds = trainer.data.InMemory(data=make_ring(4000, seed=1), batch_size=1000)
    cfg.train_losses = {
        "real": Verdict(logits="preds.real", is_real=True),
        "fake": Verdict(logits="preds.fake", is_real=False),
        "fool": Verdict(logits="preds.fake", is_real=True),
    }
    cfg.schedules = {"learning_rate": optax.cosine_decay_schedule(2e-3, cfg.ref.num_train_steps)}
    rate = cfg.ref.schedules["learning_rate"]
    cfg.optimizer = trainer.optim.partition(
        {"generator": optax.adam(rate, b1=0.5), "discriminator": optax.adam(rate, b1=0.5)}
    )
    cfg.evals = {"eval": trainer.Evaluator(at_start=True, every=1000, metrics={"ring": Coverage()})}
    return cfg
