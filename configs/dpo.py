"""Direct preference optimization of a pretrained decoder.

python -m trainer.main --cfg=configs/dpo.py --cfg.train_ds.path=pairs.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    cfg.train_ds = trainer.data.Preference(path=trainer.data.sample_path("preferences.jsonl"), batch_size=8)
    cfg.num_epochs = 3
    cfg.eval_ds.share = 0.1
    cfg.train_losses = {"dpo": trainer.losses.DPO(beta=0.1)}
    cfg.evals = {"eval": trainer.Evaluator(summaries={"answers": trainer.summaries.Answers(prompts=[])})}
    cfg.schedules.learning_rate.peak = 5e-6
    return cfg
