"""Extractive question answering with an encoder such as BERT.

python -m trainer.main --cfg=configs/qa.py --cfg.train_ds.path=squad.json
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.SpanPredictor(pretrained="distilbert/distilbert-base-uncased")
    cfg.train_ds = trainer.data.Questions(path=trainer.data.sample_path("questions.jsonl"), batch_size=16)
    cfg.train_losses = {"qa": trainer.losses.QuestionAnswering(config=trainer.losses.LossConfig())}
    cfg.evals = {"eval": trainer.Evaluator(metrics={"answers": trainer.metrics.AnswerMatch()})}
    cfg.eval_ds.share = 0.1
    cfg.num_epochs = 3
    cfg.schedules.learning_rate.peak = 1e-4
    cfg.optimizer[2] = trainer.optim.scale_head(factor=20)
    return cfg
