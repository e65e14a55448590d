"""Image classification with a pretrained DINOv2 or ViT, on a folder for each class or on rows with images.

python -m trainer.main --cfg=configs/image_finetune.py --cfg.train_ds.path=photos/
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.train_ds = trainer.data.PretrainedImageClassification(
        path=trainer.data.sample_path("shape_classes.parquet"), batch_size=16, checkpoint=cfg.ref.model.pretrained
    )
    labels = cfg.ref.train_ds.label_names
    cfg.model = trainer.models.ImageClassifier(pretrained="facebook/dinov2-small", labels=labels)
    cfg.train_losses = {"classify": trainer.losses.SoftmaxCrossEntropy()}
    cfg.train_metrics = {"accuracy": trainer.metrics.Accuracy()}
    cfg.evals = {"eval": trainer.ClassifierEvaluator()}
    cfg.eval_ds.share = 0.1
    cfg.num_epochs = 3
    cfg.schedules.learning_rate.peak = 2e-5
    cfg.optimizer[2] = trainer.optim.scale_head(factor=20)
    return cfg
