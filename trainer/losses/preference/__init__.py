"""Losses on preference pairs."""

from trainer.losses.preference.dpo import DPO, BradleyTerry

__all__ = ["DPO", "BradleyTerry"]
