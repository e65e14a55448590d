"""Prompts for a model to answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.errors import ConfigError


def encode_prompt(
    tokenizer: Tokenizer, prompt: str | Sequence[Message], variables: Mapping[str, Any] | None = None
) -> list[int]:
    """The tokens that a model continues: a string as it is, or a chat up to where the assistant's answer starts."""
    if isinstance(prompt, str):
        return list(tokenizer.stream(prompt, append_eos=False))
    return tokenizer.encode_rendered(tokenizer.render(prompt, add_generation_prompt=True, **(variables or {})))


def encode_question(tokenizer: Tokenizer, text: str, *, plain: bool = False) -> list[int]:
    """A prompt that a person typed. It is a user's message, unless `plain` is set or there is no chat template."""
    is_chat = tokenizer.has_chat_template and not plain
    return encode_prompt(tokenizer, [{"role": "user", "content": text}] if is_chat else text)


def tokenizer_of(pipeline: Any) -> Tokenizer:
    if not hasattr(type(pipeline), "loaded_tokenizer"):
        raise ConfigError(f"prompts need a tokenizer, and a {type(pipeline).__name__} pipeline has none.")
    return pipeline.loaded_tokenizer
