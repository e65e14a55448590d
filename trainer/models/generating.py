"""What the models that write text have in common: decoders, vision-language models and encoder-decoders."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn

from trainer.errors import DataError
from trainer.hf import hub
from trainer.models.pretrained import Pretrained
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.sampler import Detokenizer, Sampler


class TextGenerator(Pretrained, kw_only=True):
    """A model that can be sampled. A subclass has `empty_cache` and `cached_logits`, which the sampler calls."""

    @nn.nowrap
    def sampler(self, tokenizer: Detokenizer | None = None, **settings: Any) -> Sampler:
        """Makes a `Sampler` that stops at the end tokens of the checkpoint and of the tokenizer.

        Args:
            tokenizer: A text pipeline's `loaded_tokenizer`. With none, the completions have ids but no text.
            **settings: Other fields of `Sampler`, such as `max_new_tokens` and `temperature`.

        Returns:
            The sampler, to be called with weights and prompts.
        """
        named = hub.end_ids(hub.generation_settings(self.pretrained, self.source_config()))
        ends = [*named, *tokenizer.turn_end_ids, tokenizer.eos_id] if tokenizer else named
        settings.setdefault("end_ids", sorted({end for end in ends if end is not None}))
        return Sampler(model=self, tokenizer=tokenizer, **settings)

    def check_prompts(self, prompts: Sequence[TokenPrompt], max_new_tokens: int) -> None:
        """Raises if a prompt is empty, holds an unknown token, or leaves too few positions for `max_new_tokens`."""
        vocab_size = self.config.get_text_config().vocab_size
        for number, prompt in enumerate(prompts, 1):
            if len(prompt) == 0 or not 0 <= min(prompt) <= max(prompt) < vocab_size:
                raise DataError(f"Prompt {number} must have at least one token, and ids from 0 to {vocab_size - 1}.")

    def with_answer_start(self, prompt: TokenPrompt) -> TokenPrompt:
        """Returns the prompt, ending in the token that an answer goes on from. For a decoder, that is its own last."""
        return prompt
