"""What a pipeline tells a model about its batches, so that a mismatch is reported before the first step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from trainer.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenSpec:
    """Describes the token batches of a pipeline. The defaults ask nothing of a model.

    Attributes:
        tokenizer: The name of the tokenizer, or None if the pipeline has none.
        vocab_size: The number of ids that the tokenizer has.
        vocabulary: Returns the id of each of the tokenizer's tokens.
        added_tokens: The id of each token in the pipeline's `add_tokens`.
        chat_tokens: Returns the ids of the special tokens that the chat template can write, if it is trained on.
        turn_ends: Returns those of them that end an answer.
        largest_token: Searches the data, which can be slow, and returns the largest id in it with that token's text.
        find_token: Searches the data for any of these ids, and returns the text of one that it holds, or None.
        max_length: The most tokens in a sequence.
        label_names: The name of each class or tag, if the task has labels.
        pixels_per_token: The side of the square that becomes one token, if the pipeline reads images.
        compares_answers: Whether training weighs answers against one another, by preferences or by rewards.
    """

    tokenizer: str | None = None
    vocab_size: int = 0
    vocabulary: Callable[[], Mapping[str, int]] = dict
    added_tokens: Mapping[str, int] = dataclasses.field(default_factory=dict)
    chat_tokens: Callable[[], Sequence[int]] = tuple
    turn_ends: Callable[[], Sequence[int]] = tuple
    largest_token: Callable[[], tuple[int, str]] = lambda: (0, "")
    find_token: Callable[[Sequence[int]], str | None] = lambda ids: None
    max_length: int = 0
    label_names: tuple[str, ...] | None = None
    pixels_per_token: int | None = None
    compares_answers: bool = False

    def check_positions(self, limit: int | None, model: str | None) -> None:
        """Raises a `ConfigError` if a sequence can be longer than the `limit` positions that `model` has learned."""
        if limit is not None and self.max_length > limit:
            raise ConfigError(f"max_length={self.max_length} is more than the {limit} positions of {model}.")


def spec_of(pipeline: object) -> TokenSpec:
    """Returns the pipeline's `token_spec()`, or the default one if it has no such method."""
    return pipeline.token_spec() if hasattr(pipeline, "token_spec") else TokenSpec()


def is_seq2seq(pipeline: object) -> bool | None:
    """Whether a pipeline's tokens are for an encoder-decoder or for a decoder, or None if it doesn't say.

    This is no part of the spec, so that it can be asked before a tokenizer or any data is read.
    """
    return getattr(pipeline, "is_seq2seq", None)
