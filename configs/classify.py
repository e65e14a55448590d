"""Text classification with an encoder such as BERT: one label, several, or scores; one text or a pair.

python -m trainer.main --cfg=configs/classify.py --cfg.train_ds.path=reviews.csv
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.train_ds = trainer.data.Classification(
        path=trainer.data.sample_path("reviews.csv"), batch_size=16, checkpoint=cfg.ref.model.pretrained
    )
    problem = cfg.ref.train_ds.problem
    cfg.model = trainer.models.SequenceClassifier(
        pretrained="distilbert/distilbert-base-uncased", labels=cfg.ref.train_ds.label_names, problem_type=problem
    )
    cfg.train_losses = {
        "classify": trainer.losses.SequenceClassification(config=trainer.losses.LossConfig(problem_type=problem))
    }
    cfg.train_metrics = trainer.metrics.for_problem(problem)
    cfg.evals = {"eval": trainer.ClassifierEvaluator()}
    cfg.eval_ds.share = 0.1
    cfg.num_epochs = 3
    cfg.schedules.learning_rate.peak = 5e-5
    cfg.optimizer[2] = trainer.optim.scale_head(factor=20)
    return cfg
