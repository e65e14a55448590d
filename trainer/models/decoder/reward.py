"""A reward model: a decoder with a scalar head."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.model import DecoderBase
from trainer.models.decoder.stack import DecoderStack
from trainer.models.layers.basic import Linear

__all__ = ["RewardModel", "RewardOutput"]


class RewardOutput(struct.PyTreeNode):
    rewards: jax.Array
    """[R, E, 2] in float32: the chosen and the rejected completion of each example, and 0 in empty slots."""
    router_logits: jax.Array | None = None


class RewardModel(DecoderBase, kw_only=True):
    """Scores both completions of each pair at their last tokens, computing the prompt once."""

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array], train: bool = False) -> RewardOutput:
        output = DecoderStack(self.architecture, self.remat, self.unroll, self.attention, name="model")(batch)
        values = Linear(1, use_bias=False, name="score")(output.hidden.astype(jnp.float32))[..., 0]
        slots = jnp.arange(batch["example_mask"].shape[1])[:, None, None] + 1
        segments, branches = (batch[name][:, None, None] for name in ("segment_ids", "branch_ids"))
        # A completion with no token of its own ends where the prompt does.
        member = (segments == slots) & ((branches == 0) | (branches == jnp.array([[1], [2]])))
        places = jnp.arange(values.shape[1])
        is_last = places == jnp.where(member, places, -1).max(-1, keepdims=True)
        return RewardOutput(jnp.where(is_last, values[:, None, None], 0).sum(-1), output.router_logits)

    def weight_names(self) -> WeightNames:
        names = self.family.names
        return dataclasses.replace(names, heads=["score"], unused=[*names.unused, "lm_head"], peft_task="SEQ_CLS")

    def export_config(self) -> dict[str, Any]:
        config = self.source_config() | {
            "architectures": [self.family.classifier],
            "id2label": {"0": "reward"},
            "label2id": {"reward": 0},
        }
        config.pop("num_labels", None)
        # transformers scores the last token that is not the pad token, so it would skip an EOS that doubles as one.
        ends = self.config.eos_token_id
        if self.config.pad_token_id in (ends if isinstance(ends, list) else [ends]):
            config["pad_token_id"] = None
        return config
