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


def image_columns(placed: Sequence[tuple[TokenPrompt, int, int]], rows: int, width: int) -> dict[str, np.ndarray]:
    """The `tiles` and `feature_ids` of packed prompts, each given with its row and its first place, in order.

    A prompt's last token is not in the batch. If no prompt has an image, there are no such columns.
    """
    tiles, used = None, [0] * rows
    is_image = np.zeros((rows, width), bool)
    for prompt, row, start in placed:
        if prompt.tiles is None or prompt.is_image is None:
            continue
        if tiles is None:
            most_in_a_row = width * len(prompt.tiles) // prompt.is_image.sum()
            tiles = np.zeros((rows, most_in_a_row, *prompt.tiles.shape[1:]), np.uint8)
        tiles[row, used[row] : used[row] + len(prompt.tiles)] = prompt.tiles
        is_image[row, start : start + len(prompt) - 1] = prompt.is_image[:-1]
        used[row] += len(prompt.tiles)
    return {} if tiles is None else {"tiles": tiles, "feature_ids": is_image.cumsum(1, np.int32) * is_image}
