"""What a language model answers to fixed prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.from_root import from_root
from trainer.core.keys import Key
from trainer.core.trees import Tree
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError
from trainer.models.decoder.model import Decoder
from trainer.models.decoder.sampling import end_ids, generate_array
from trainer.summaries.base import Summary, TextValue
from trainer.summaries.samples import FirstRows

__all__ = ["Answers"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answers(Summary):
    """Samples from a `Decoder`, with the training pipeline's tokenizer. With no prompts it logs nothing.

    Attributes:
        plain: Continues each prompt as it is. Otherwise it is a user's message, if the tokenizer has a chat template.
        temperature: 0 is greedy.
    """

    prompts: Sequence[str] = ()
    plain: bool = False
    max_new_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    params: Key = "all_params"
    model: Any = from_root("model")
    train_ds: Any = from_root("train_ds")

    def get_state(self, params: Tree) -> FirstRows:
        tokens = self.generate(params) if self.prompts else jnp.zeros((0, 1), jnp.int32)
        return FirstRows(columns={"tokens": tokens}, mask=jnp.ones(len(tokens), bool), count=len(tokens))

    def compute(self, state: FirstRows, examples: Sequence[Any]) -> Any:
        pairs = zip(self.prompts, self.decode(state.columns["tokens"]), strict=True)
        return TextValue([f"{prompt}\n→ {answer}" for prompt, answer in pairs]) if self.prompts else {}

    def generate(self, params: Tree) -> jax.Array:
        if not isinstance(self.model, Decoder):
            raise ConfigError(
                f"only a Decoder can be sampled from here, and the model is a {type(self.model).__name__}."
            )
        tokenizer = self._tokenizer
        ends = [end for end in (*end_ids(self.model), *tokenizer.turn_end_ids, tokenizer.eos_id) if end is not None]
        options = (self.max_new_tokens, ends, self.temperature, self.top_p, self.seed)
        return generate_array(self.model, params, [self._encode(prompt) for prompt in self.prompts], *options)

    def decode(self, tokens: jax.Array) -> list[str]:
        # A new model has more vectors than the tokenizer has tokens.
        rows = (row[(row >= 0) & (row < self._tokenizer.vocab_size)] for row in np.asarray(tokens))
        return [self._tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    @property
    def _tokenizer(self) -> Tokenizer:
        if not hasattr(type(self.train_ds), "loaded_tokenizer"):
            raise ConfigError(f"prompts need a tokenizer, and a {type(self.train_ds).__name__} pipeline has none.")
        return self.train_ds.loaded_tokenizer

    def _encode(self, prompt: str) -> list[int]:
        tokenizer = self._tokenizer
        if tokenizer.has_chat_template and not self.plain:
            chat = tokenizer.render([{"role": "user", "content": prompt}], add_generation_prompt=True)
            return tokenizer.encode_rendered(chat)
        return tokenizer.encode(prompt)[: -1 if tokenizer.appends_eos else None]
