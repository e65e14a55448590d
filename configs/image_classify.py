"""Image classification with a small convolutional network, on a folder for each class or on Parquet with images.

python -m trainer.main --cfg=configs/image_classify.py --cfg.train_ds.path=photos/
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.train_ds = trainer.data.ImageClassification(
        path=trainer.data.sample_path("shape_classes.parquet"),
        image_size=32,
        transforms=[trainer.data.RandomCrop(padding=3)],  # Add RandomFlip() if a mirror image has the same class.
        batch_size=32,
    )
    cfg.model = trainer.models.ConvNet(labels=cfg.ref.train_ds.label_names)
    cfg.train_losses = {"classify": trainer.losses.SoftmaxCrossEntropy()}
    cfg.train_metrics = {"accuracy": trainer.metrics.Accuracy()}
    cfg.evals = {"eval": trainer.ClassifierEvaluator()}
    cfg.eval_ds.share = 0.1
    cfg.num_epochs = 15
    cfg.log_metrics_every = 10
    cfg.schedules.learning_rate.peak = 3e-3
    return cfg
