"""A reward model: a decoder with a scalar head."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from trainer.hf import hub
from trainer.hf.weight_names import WeightNames
from trainer.models.decoder.model import DecoderBase
from trainer.models.decoder.stack import StackOutput
from trainer.models.layers.basic import Linear
from trainer.tokens.batch import TokenBatch, completion_mask


class RewardOutput(struct.PyTreeNode):
    """What a `RewardModel` returns for R rows of W tokens, with E example slots in each row.

    Attributes:
        rewards: The rewards of each pair's chosen and rejected completion, `[R, E, 2]`. An empty slot gets 0.
        router_logits: `[layers, R, W, experts]`, if the model has experts.
    """

    rewards: jax.Array
    router_logits: jax.Array | None = None


class RewardModel(DecoderBase, kw_only=True):
    """A decoder with a scalar head, which scores both completions of each pair at their last tokens.

    It takes the batches of `trainer.data.Preference`, computes each prompt once, and returns a `RewardOutput`.

    Example:
        >>> model = trainer.models.RewardModel(pretrained="HuggingFaceTB/SmolLM2-135M", lora_rank=16)
    """

    takes_trees = True

    @nn.compact
    def __call__(self, batch: TokenBatch, train: bool = False) -> RewardOutput:
        """Scores the pairs of a packed batch. Only adapters have dropout."""
        output = self._body(batch)
        values = Linear(1, use_bias=False, name="score")(output.hidden.astype(jnp.float32))[..., 0]
        member = completion_mask(batch, with_prompt=True)  # An empty completion ends where the prompt does.
        places = jnp.arange(values.shape[1])
        is_last = places == jnp.where(member, places, -1).max(-1, keepdims=True)
        return RewardOutput(jnp.where(is_last, values[:, None, None], 0).sum(-1), output.router_logits)

    def _body(self, batch: TokenBatch) -> StackOutput:
        return self._stack(name="model")(batch)

    def weight_names(self) -> WeightNames:
        names = super().weight_names()
        return dataclasses.replace(names, heads=["score"], unused=[*names.unused, "lm_head"], peft_task="SEQ_CLS")

    def export_config(self) -> dict[str, Any]:
        config = self.source_config() | {
            "architectures": [self.family.classifier] if self.family.classifier else None,
            "id2label": {"0": "reward"},
            "label2id": {"reward": 0},
        }
        config.pop("num_labels", None)
        # transformers scores the last token that is not the pad token, so it would skip an EOS that doubles as one.
        text = self.config.get_text_config()
        ends = hub.setting(config, "eos_token_id") or text.eos_token_id
        if self.family.classifier and text.pad_token_id in (ends if isinstance(ends, list) else [ends]):
            return hub.with_setting(config, pad_token_id=None)
        return config
