"""A language model on plain text: a small decoder from scratch with bytes as tokens, or `model.pretrained`.

python -m trainer.main --cfg=configs/lm.py --cfg.train_ds.path=book.txt
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(width=128, depth=3, heads=4)
    cfg.train_ds = trainer.data.Text(path=trainer.data.sample_path("text.txt"), batch_size=16, max_length=128)
    cfg.train_losses = {"lm": trainer.losses.CausalLM(config=trainer.losses.LossConfig())}
    cfg.evals = {"eval": trainer.Evaluator(summaries={"answers": trainer.summaries.Answers(prompts=[])})}
    cfg.schedules.learning_rate.peak = 3e-3
    cfg.num_epochs = 2
    cfg.log_metrics_every = 10
    cfg.checkpointer.save_interval_steps = 500
    return cfg
