"""The small language model of `lm.py` with top-k experts and the load-balancing loss."""

from trainer import config

with config.imports():
    import trainer


def get_config():
    cfg = config.load("lm")
    cfg.model.num_experts = 4
    cfg.model.top_k = 2
    cfg.model.mlp_width = 192
    top_k = cfg.ref.model.architecture.mixture.top_k  # With `model.pretrained`, it is the checkpoint's.
    cfg.train_losses["load_balancing"] = trainer.losses.LoadBalancing(top_k=top_k, weight=0.02)
    return cfg
