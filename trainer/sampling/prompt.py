"""What the sampler continues: a prompt's tokens, with its images."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class TokenPrompt(Sequence[int]):
    """A prompt to sample from. It is also the sequence of its ids, so text alone can be given as a plain list.

    Attributes:
        ids: The N tokens.
        tiles: The images, `[T, S, S, 3]` as bytes, in the order of their tokens.
        is_image: `[N]`. Whether an image feature replaces the token. The last token is text.
    """

    ids: Sequence[int]
    tiles: np.ndarray | None = None
    is_image: np.ndarray | None = None

    @classmethod
    def of(cls, prompt: Sequence[int]) -> "TokenPrompt":
        return prompt if isinstance(prompt, TokenPrompt) else cls(prompt)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return self.ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)
