"""A model of one's own, with no language-model code.

python -m trainer.main --cfg=experiments/spirals/classify_spirals.py --cfg.model.width=32
"""

from trainer import config

with config.imports():
    import optax
    from spirals import Mlp, make_spirals

    import trainer


def get_config():
    cfg = trainer.Trainer()
    cfg.num_train_steps = 600
    cfg.train_ds = trainer.data.InMemory(data=make_spirals(2000, seed=0), batch_size=64)
    cfg.eval_ds = trainer.data.InMemory(data=make_spirals(500, seed=1), batch_size=250)
    cfg.model = Mlp(inputs="batch.point")
    cfg.train_losses = {"fit": trainer.losses.SoftmaxCrossEntropy(logits="preds.logits", labels="batch.labels")}
    cfg.train_metrics = {"accuracy": trainer.metrics.Accuracy(), "weight_norm": trainer.metrics.TreeNorm(tree="params")}
    cfg.train_summaries = {"features": trainer.summaries.Histogram(values="interms.features")}
    cfg.schedules = {"learning_rate": optax.cosine_decay_schedule(1e-2, cfg.ref.num_train_steps)}
    cfg.optimizer = optax.adamw(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.evals = {"eval": trainer.Evaluator(every=200)}
    return cfg
