"""Text embeddings for search and similarity, from pairs of an `anchor` and its `positive`, with in-batch negatives.

python -m trainer.main --cfg=configs/embed.py --cfg.train_ds.path=pairs.csv
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Embedder(pretrained="sentence-transformers/all-MiniLM-L6-v2")
    cfg.train_ds = trainer.data.TextPairs(path=trainer.data.sample_path("tickets.csv"), batch_size=32)
    cfg.train_losses = {"embed": trainer.losses.InBatchNegatives()}
    cfg.evals = {
        "eval": trainer.Evaluator(metrics={"retrieval": trainer.metrics.Retrieval()}),
        "similarity": trainer.Evaluator(ds=None, losses={}, metrics={"similarity": trainer.metrics.Similarity()}),
    }
    cfg.eval_ds.share = 0.1
    cfg.eval_ds.max_examples = 1000
    cfg.num_epochs = 3
    cfg.schedules.learning_rate.peak = 5e-5
    return cfg
