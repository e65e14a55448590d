"""Adds tokens to a pretrained model: to its tokenizer, and to its tables of token vectors."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trainer.errors import ConfigError, NoTokenizer
from trainer.hf import hub
from trainer.hf.checkpoint import Tensor, Window

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_PADDING = 1024
_ROWS_AT_ONCE = 4096


def checked_tokens(tokens: Sequence[str] | None, field: str) -> tuple[str, ...]:
    """Returns the tokens as a tuple. Raises for the mistakes that show without a tokenizer."""
    if isinstance(tokens, str):
        raise ConfigError(f"{field} must be a list of tokens, such as [{tokens!r}].")
    for token in tokens or ():
        if not isinstance(token, str) or not token:
            raise ConfigError(f"{field} holds {token!r}, but each token must be a string that is not empty.")
    if repeated := [token for token, count in collections.Counter(tokens).items() if count > 1]:
        raise ConfigError(f"{field} holds {repeated[0]!r} more than once.")
    return tuple(tokens or ())


def load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    """Loads a new copy of a model's transformers tokenizer."""
    import transformers

    folder = hub.tokenizer_folder(name)
    try:
        # With mistral-common installed, a folder with tekken.json would give a tokenizer that has no Jinja template.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            os.fspath(folder), trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # Missing and broken files surface as many kinds of error.
        raise NoTokenizer(f"Can't load a tokenizer from {name}: {' '.join(str(error).split())[:300]}") from error
    # Given only a config.json, transformers builds a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise NoTokenizer(f"{name} has no tokenizer files. Set the pipeline's tokenizer to a model that has them.")
    return tokenizer


def missing_from(name: str, tokens: Sequence[str]) -> tuple[str, ...]:
    """Returns those of the tokens that this model's tokenizer doesn't have yet."""
    vocabulary = load_tokenizer(name).get_vocab() if tokens else {}
    return tuple(token for token in tokens if token not in vocabulary)


def add_to_tokenizer(tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[str], name: str) -> dict[int, list[int]]:
    """Adds the tokens in place. Returns the id of each, with the ids that spelled its text until now."""
    import transformers

    vocabulary = tokenizer.get_vocab()
    spellings = [tokenizer.encode(token, add_special_tokens=False) for token in tokens]
    for token, ids in zip(tokens, spellings, strict=True):
        # A vocabulary may write a token differently from its text, such as "Ġthe" for " the".
        if token in vocabulary or (len(ids) == 1 and tokenizer.decode(ids) == token):
            raise ConfigError(f"add_tokens: {token!r} is already a token of {name}. Remove it from the list.")
    tokenizer.add_tokens([transformers.AddedToken(token, normalized=False, special=False) for token in tokens])
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    for token, number in zip(tokens, ids, strict=True):
        if number not in tokenizer.encode(token, add_special_tokens=False) or tokenizer.decode([number]) != token:
            raise ConfigError(
                f"add_tokens: the tokenizer of {name} can't keep {token!r} as one token. "
                f"It would read it back as {tokenizer.decode(tokenizer.encode(token, add_special_tokens=False))!r}."
            )
    return dict(zip(ids, spellings, strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddedTokens:
    """The tokens for which a model's base checkpoint has no trained vectors.

    Attributes:
        ids: Their ids, with those of the new tokens first.
        spellings: For each id that has no vector yet, the ids that spelled its text before it was added.
        tokenizer: The transformers tokenizer with those tokens added, if there are any.
    """

    ids: tuple[int, ...] = ()
    spellings: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    tokenizer: "PreTrainedTokenizerBase | None" = None

    @staticmethod
    def to_model(name: str, tokens: tuple[str, ...]) -> "AddedTokens":
        """Adds the tokens to the tokenizer of the model with this hub name or folder."""
        return _added(name, hub.tokenizer_folder(name).resolve(), tokens)

    def rows_in_use(self, size: int) -> int:
        """Returns how many rows a table of this size needs once it has the tokens."""
        return max(size, max(self.ids, default=0) + 1)

    def table_size(self, size: int) -> int:
        """Pads `rows_in_use`, so that any power of two up to 1,024 that divided the old size divides the new one."""
        needed = self.rows_in_use(size)
        return needed + -needed % math.gcd(size, _MOST_PADDING)

    def grows_to(self, size: int, grown: int) -> bool:
        """Whether a stored table fits one of `grown` rows: it is the base model's, or an export's with no padding."""
        return self.table_size(size) == grown or size == max(self.ids) + 1 < grown

    def for_checkpoint(self, name: str) -> "AddedTokens":
        """Leaves out the spellings if this checkpoint has the tokens already, so that its own vectors are used."""
        if self.tokenizer is None or not self.spellings:
            return self
        try:
            theirs = load_tokenizer(name).get_added_vocab()
        except NoTokenizer:
            return self
        has_them = all(theirs.get(self.tokenizer.convert_ids_to_tokens(new)) == new for new in self.spellings)
        return AddedTokens(ids=self.ids) if has_them else self

    def read_rows(self, table: Tensor, rows: range) -> np.ndarray:
        """Reads consecutive rows of the grown table, in the dtype of the stored one.

        A new token starts as the mean of the tokens that spelled it. Any other new row is the mean of the whole table.
        """
        size, width = table.shape
        stored = table.read((slice(min(rows.start, size - 1), min(rows.stop, size)),))
        result = np.empty((len(rows), width), stored.dtype)
        kept = max(0, min(rows.stop, size) - rows.start)
        result[:kept] = stored[:kept]
        if kept < len(rows):
            result[kept:] = _mean(table, _chunks(size))
        for number, spelling in self.spellings.items():
            if number in rows:
                pieces = [(slice(piece, piece + 1),) for piece in spelling if piece < size]
                result[number - rows.start] = _mean(table, pieces or _chunks(size))
        return result


@functools.lru_cache(maxsize=8)
def _added(name: str, folder: object, tokens: tuple[str, ...]) -> AddedTokens:
    """`folder` is part of the cache's key, since a relative name depends on the working directory."""
    try:
        tokenizer = load_tokenizer(name)
    except NoTokenizer as error:
        raise ConfigError(
            f"model.add_tokens needs the model's own tokenizer, but {name} has none that loads."
        ) from error
    spellings = add_to_tokenizer(tokenizer, tokens, name)
    return AddedTokens(ids=tuple(spellings), spellings=spellings, tokenizer=tokenizer)


def _chunks(size: int) -> list[Window]:
    return [(slice(start, min(size, start + _ROWS_AT_ONCE)),) for start in range(0, size, _ROWS_AT_ONCE)]


def _mean(table: Tensor, windows: Sequence[Window]) -> np.ndarray:
    total = sum(table.read(window).astype(np.float64).sum(0) for window in windows)
    return np.asarray(total / sum(rows.stop - rows.start for (rows,) in windows), np.float32)
