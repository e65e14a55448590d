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
from trainer.data.chat.prompts import tokenizer_of
from trainer.data.tasks.chat_pipeline import encode_question, reads_chats
from trainer.models.decoder.model import as_decoder
from trainer.models.decoder.sampling import Sampler
from trainer.summaries.base import Summary, TextValue
from trainer.summaries.samples import FirstRows

__all__ = ["Answers"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answers(Summary):
    """Logs a `Decoder`'s answers to a few fixed prompts. To score answers, use `trainer.GenerationEvaluator`.

    Attributes:
        prompts: The texts to answer. With none, nothing is logged.
        plain: Continues each prompt as it is. Otherwise it is a user's message, if the training data holds chats.
        max_new_tokens: An answer is cut after so many tokens.
        temperature: Divides the logits. At 0 the most likely token is taken.
        top_p: Draws only from the fewest most likely tokens whose probabilities add up to this.
        seed: The seed of the random draws, which are the same at every step.
        params: The key of the weights to sample from.
        model: The model. By default it is the trainer's.
        train_ds: The pipeline whose tokenizer is used. By default it is the trainer's.

    Example:
        >>> answers = trainer.summaries.Answers(prompts=["What is a prime number?"], max_new_tokens=100)
        >>> evaluator = trainer.Evaluator(every=500, summaries={"answers": answers})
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
        if not self.prompts:
            return {}
        pairs = zip(self.prompts, self.decode(state.columns["tokens"]), strict=True)
        return TextValue([f"{prompt}\n→ {answer}" for prompt, answer in pairs])

    def generate(self, params: Tree) -> jax.Array:
        """Samples the answers. This also works under `jax.jit`.

        Args:
            params: All weights, the frozen ones too.

        Returns:
            The new tokens, `[prompts, max_new_tokens]`, negative after an answer's end.
        """
        sampler, as_chat = self._sampler(), not self.plain and reads_chats(self.train_ds)
        prompts = [encode_question(self.train_ds, prompt, as_chat=as_chat) for prompt in self.prompts]
        return sampler.token_array(params, prompts, seed=self.seed)

    def decode(self, tokens: jax.Array) -> list[str]:
        """The text of each answer.

        Args:
            tokens: What `generate` returned.
        """
        return list(map(self._sampler().text, np.asarray(tokens)))

    def _sampler(self) -> Sampler:
        settings = {name: getattr(self, name) for name in ("max_new_tokens", "temperature", "top_p")}
        return as_decoder(self.model).sampler(tokenizer_of(self.train_ds), **settings)
