"""The default DPO config, which says when its first update starts."""

from trainer import Callback, config


class Announce(Callback):
    def on_step(self, step, state, aux):
        print("started", flush=True)


def get_config():
    cfg = config.load("dpo")
    cfg.callbacks = [Announce()]
    return cfg
