"""Tokenizes text that comes from no row of a pipeline, as a row with that text would be."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.chat.oddities import with_typed_tokens
from trainer.data.chat.rows import Row
from trainer.data.chat.splitting import split
from trainer.data.chat.tokenizer import Message, Tokenizer
from trainer.data.example import Tally
from trainer.data.readers import Record
from trainer.errors import ConfigError


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of a plain string that a model continues."""
    return split(tokenizer, Row(prompt=text, completions=(), record=Record({}))).prompt


def encode_answered(
    tokenizer: Tokenizer, prompt: str | Sequence[Message], answer: str | Sequence[Message], variables: Mapping[str, Any]
) -> list[int]:
    """The tokens of a prompt and its answer, both strings or both chats, as a reward model is trained to read them."""
    prompt, answer = (part if isinstance(part, str) else tuple(part) for part in (prompt, answer))
    row = Row(prompt=prompt, completions=(answer,), record=Record({}), variables=variables)
    tokens = split(tokenizer, with_typed_tokens(tokenizer, row, Tally(), as_text=None))
    return tokens.prompt + tokens.completions[0]


def tokenizer_of(pipeline: Any) -> Tokenizer:
    if not hasattr(type(pipeline), "loaded_tokenizer"):
        raise ConfigError(f"prompts need a tokenizer, and a {type(pipeline).__name__} pipeline has none.")
    return pipeline.loaded_tokenizer
