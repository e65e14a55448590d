"""A new causal model that reads and predicts both text tokens and discrete image tokens.

python -m trainer.main --cfg=configs/vision_lm.py --cfg.train_ds.path=photos/
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.train_ds = trainer.data.VisionText(path=trainer.data.sample_path("shapes.parquet"), batch_size=8)
    # The loss is 0.5 · (vision + text + aux), where aux balances the experts if there are any.
    cfg.model = trainer.models.Decoder(vocab_size=cfg.ref.train_ds.vocab_size, width=96, depth=2, aux_loss_scale=0.5)
    cfg.train_losses = {"vision_lm": trainer.losses.VisionCausalLM()}
    cfg.eval_ds.share = 0.1
    cfg.evals = {"eval": trainer.Evaluator(summaries={"images": trainer.summaries.PredictedImages()})}
    cfg.num_epochs = 10
    cfg.schedules.learning_rate.peak = 3e-3
    return cfg
