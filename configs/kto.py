"""KTO of a pretrained decoder, on completions with a boolean `label`, or on preference pairs.

python -m trainer.main --cfg=configs/kto.py --cfg.train_ds.path=feedback.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    cfg.train_ds = trainer.data.Unpaired(path=trainer.data.sample_path("preferences.jsonl"), batch_size=8)
    cfg.eval_ds.share = 0.1
    cfg.train_losses = {"kto": trainer.losses.KTO(beta=0.1)}
    cfg.evals = {"eval": trainer.Evaluator(summaries={"answers": trainer.summaries.Answers(prompts=[])})}
    cfg.schedules.learning_rate.peak = 5e-6
    return cfg
