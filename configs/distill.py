"""Distillation: a decoder learns a teacher's distribution over the next token, on the data's completions or its own.

python -m trainer.main --cfg=configs/distill.py --cfg.train_ds.path=chats.jsonl --cfg.train_ds.sampled_share=0.5
"""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("base")
    cfg.model = trainer.models.Decoder(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    cfg.train_ds = trainer.rl.OnPolicy(
        path=trainer.data.sample_path("instructions.jsonl"), batch_size=8, sampled_share=0.0
    )
    cfg.train_losses = {"distill": trainer.losses.Distillation(teacher="HuggingFaceTB/SmolLM2-360M-Instruct", beta=0.5)}
    cfg.evals = {"eval": trainer.Evaluator(summaries={"answers": trainer.summaries.Answers(prompts=[])})}
    cfg.schedules.learning_rate.peak = 5e-5
    return cfg
