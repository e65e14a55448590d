"""Supervised fine-tuning of a pretrained decoder, on completions or on every assistant turn of a chat.

python -m trainer.main --cfg=configs/sft.py --cfg.train_ds.path=chats.jsonl
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    cfg.train_ds = trainer.data.SFT(path=trainer.data.sample_path("instructions.jsonl"), batch_size=8)
    cfg.train_losses = {"lm": trainer.losses.CausalLM(config=trainer.losses.LossConfig())}
    cfg.evals = {"eval": trainer.Evaluator(summaries={"answers": trainer.summaries.Answers(prompts=[])})}
    cfg.schedules.learning_rate.peak = 5e-5
    return cfg
