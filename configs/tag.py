"""A tag for each word, such as named entities, with an encoder such as BERT.

python -m trainer.main --cfg=configs/tag.py --cfg.train_ds.path=train.conll
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.train_ds = trainer.data.Tagging(
        path=trainer.data.sample_path("entities.conll"), batch_size=16, checkpoint=cfg.ref.model.pretrained
    )
    labels = cfg.ref.train_ds.label_names
    cfg.model = trainer.models.TokenClassifier(pretrained="distilbert/distilbert-base-uncased", labels=labels)
    cfg.train_losses = {"tag": trainer.losses.TokenClassification(config=trainer.losses.LossConfig())}
    cfg.evals = {"eval": trainer.Evaluator(metrics={"entities": trainer.metrics.EntityF1(label_names=labels)})}
    cfg.eval_ds.share = 0.1
    cfg.num_epochs = 3
    cfg.schedules.learning_rate.peak = 1e-4
    cfg.optimizer[2] = trainer.optim.scale_head(factor=20)
    return cfg
