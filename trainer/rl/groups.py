"""Packs groups of sampled completions into batches. Each group shares one copy of its prompt."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from trainer.data.dataset import Computed
from trainer.data.example import Example
from trainer.data.feed import Batch
from trainer.data.images.packing import Encoded, ImageInfo, with_images
from trainer.data.images.prompts import PromptImages
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import PackedRows
from trainer.data.sharing import Sharing
from trainer.data.tasks.prompts import Prompt
from trainer.system import devices
from trainer.tokens.layout import group_layout
from trainer.tokens.scores import IGNORE_INDEX


class Rollout(TypedDict):
    """A sampled completion. It is JSON data, so that a checkpoint can hold a round that is still in use.

    Attributes:
        group: The index of its prompt in the round.
        ids: Its tokens.
        mask: If there are replies among them, 1 for each token that was sampled.
        images: If there are any, those of its prompt and then those of its replies.
        columns: Floats for the batch by name: one for each sampled token, or one for the whole completion.
    """

    group: int
    ids: list[int]
    mask: NotRequired[list[int]]
    images: NotRequired[list[ImageInfo]]
    columns: dict[str, float | list[float]]


def stand_in(prompts: Sequence[Prompt], group: int, length: int) -> Rollout:
    return Rollout(group=group, ids=[0] * length, images=list(prompts[group].images), columns={})


class GroupBatcher:
    """Makes batches of one shape, whatever the lengths of the completions are.

    A group that is too long for a row is split into parts, each with its own copy of the prompt unless they meet
    in a tree.

    Args:
        prompt_sizes: The number of tokens in each prompt of the data.
        groups: The most groups in a batch.
        group_size: The most completions in a group.
        may_split: Whether an environment adds to the prompts, so that those of a group may differ.
        max_new_tokens: The most tokens in a completion.
        row_tokens: The most tokens wanted in a row.
        shards: The number of devices that a microbatch is split over.
        columns: The float columns of the batch, each with its value for the completions that don't give one.
        images: The pipeline's, if it reads any.
    """

    def __init__(
        self,
        prompt_sizes: np.ndarray,
        *,
        groups: int,
        group_size: int,
        may_split: bool = False,
        max_new_tokens: int,
        row_tokens: int,
        shards: int,
        columns: Mapping[str, float],
        images: PromptImages | None = None,
    ) -> None:
        multiple = min(devices.current().row_multiple, row_tokens)
        self._row_tokens = row_tokens // multiple * multiple
        self._group_size, self._max_new_tokens, self._columns = group_size, max_new_tokens, columns
        self._may_split, self._images = may_split, images
        longest = int(prompt_sizes.max())
        whole_group = longest + group_size * max_new_tokens
        largest = min(whole_group, self._room(longest))
        fewest_in_a_part = min((self._room(size) - size) // max_new_tokens for size in np.unique(prompt_sizes))
        # Lengths change as the model learns, so no widths can be fitted to them. One row holds a device's share of
        # the longest possible round, or as much of it as it may, and a narrower one takes what is left.
        wide = min(self._row_tokens, whole_group * math.ceil(groups / shards))
        narrow = max(wide / 4, min(largest, wide / 2))
        widths = (narrow, wide, max(wide, largest))
        packer = Packer(
            widths=tuple(sorted({math.ceil(width / multiple) * multiple for width in widths})),
            limit=self._row_tokens,
            shards=shards,
            batch_size=groups * math.ceil(group_size / (1 if may_split else fewest_in_a_part)),
            smallest=int(prompt_sizes.min()) + 1,
            largest=largest,
            multiple=multiple,
            most_widths=max(3, devices.current().most_row_widths),
        )
        layout = PackedRows()
        self._blank = self._example([0], {0: Rollout(group=0, ids=[0], columns={})})
        self._batcher = Batcher(packer=packer, pack=layout.pack, token_mask=layout.token_mask, like=self._blank)

    def add_images(self, prompts: Iterable[Example] | None, encoded: Encoded | None) -> None:
        """Gives the batches room for the images of these prompts, or for any if they are not known."""
        assert self._images is not None
        self._batcher = with_images(self._batcher, self._images.processor, prompts, encoded)

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        rollouts: Sequence[Rollout],
        skipped_tokens: int = 0,
        skipped_completions: int = 0,
    ) -> Batch:
        """Packs the rollouts. The column `rollout_ids` is one more than the index of each target's rollout.

        The counts of what was skipped travel with the first example, and a loss adds them to its divisor.
        """
        if not rollouts:
            arrays = self._batcher([self._blank]).arrays
            empty = tuple(stack.replace(count=np.zeros_like(stack.count)) for stack in arrays.stacks)
            return Batch(arrays.replace(stacks=empty))
        first, *rest = self._examples(prompts, rollouts)
        skipped = {"skipped_tokens": np.int32(skipped_tokens), "skipped_completions": np.int32(skipped_completions)}
        return self._batcher([first.with_values(**skipped), *rest])

    def suit_to(self, rounds: Sequence[Sequence[Prompt]], sharing: Sharing, spare_tokens: int) -> None:
        """Makes its rows trees if the prompts of rounds like these have enough in common."""

        def update(number: int) -> list[Example]:
            # The lengths of the completions are not known, so the rounds have them from short to the longest.
            prompts, most = rounds[number], math.ceil(self._max_new_tokens * (number + 1) / len(rounds))
            lengths = np.random.RandomState(number).randint((most + 1) // 2, most + 1, (len(prompts), self._group_size))
            rollouts = [stand_in(prompts, group, int(length)) for (group, _), length in np.ndenumerate(lengths)]
            return self._examples([prompt.ids for prompt in prompts], rollouts)

        self._batcher = self._batcher.suited_to(Computed(len(rounds), update), sharing, spare_tokens)
        if self._may_split:  # What the environment adds to the prompts is not known yet, and may well be shared.
            self._batcher = self._batcher.with_sharing(sharing)

    def _examples(self, prompts: Sequence[Sequence[int]], rollouts: Sequence[Rollout]) -> list[Example]:
        groups: dict[int, dict[int, Rollout]] = {}
        for index, rollout in enumerate(rollouts):
            groups.setdefault(rollout["group"], {})[index] = rollout
        return [
            self._example(prompts[group], part)
            for group, members in groups.items()
            for part in self._parts(len(prompts[group]), members)
        ]

    def _room(self, prompt_size: int) -> int:
        """The most tokens in a part. A long prompt gets a longer row, so that its copies are at most half the work."""
        return max(self._row_tokens, 2 * prompt_size + self._max_new_tokens)

    def _parts(self, prompt_size: int, members: Mapping[int, Rollout]) -> Iterator[dict[int, Rollout]]:
        part: dict[int, Rollout] = {}
        size = prompt_size
        for index, rollout in members.items():
            if size + len(rollout["ids"]) > self._room(prompt_size):
                yield part
                part, size = {}, prompt_size
            part[index] = rollout
            size += len(rollout["ids"])
        yield part

    def _example(self, prompt: Sequence[int], part: Mapping[int, Rollout]) -> Example:
        tokens = group_layout(prompt, [rollout["ids"] for rollout in part.values()])
        branches = tokens["branch_ids"]
        sampled = [rollout.get("mask", [1] * len(rollout["ids"])) for rollout in part.values()]
        is_target = np.concatenate([[0] * len(prompt), *sampled]).astype(bool)
        tokens["labels"][~is_target] = IGNORE_INDEX
        id_of_branch = np.array([0, *(index + 1 for index in part)], np.int32)
        tokens["rollout_ids"] = id_of_branch[branches] * is_target
        for name, default in self._columns.items():
            tokens[name] = np.full(len(branches), default, np.float32)
            for index, rollout in part.items():
                tokens[name][tokens["rollout_ids"] == index + 1] = rollout["columns"].get(name, default)
        values = {"skipped_tokens": 0, "skipped_completions": 0, "max_new_tokens": self._max_new_tokens}
        arrays = {name: np.array(value, np.int32) for name, value in values.items()}
        return Example(tokens=tokens, values=arrays, info={"images": self._images_in(prompt, list(part.values()))})

    def _images_in(self, prompt: Sequence[int], rollouts: Sequence[Rollout]) -> list[ImageInfo]:
        """Those of the prompt, and then those of each rollout's replies. A reply at its end has been left out."""
        if self._images is None:
            return []
        images = self._images.shown_in(prompt, rollouts[0].get("images", []))
        of_prompt = len(images)
        for rollout in rollouts:
            replied = [token for token, mask in zip(rollout["ids"], rollout.get("mask", ()), strict=False) if not mask]
            images += self._images.shown_in(replied, rollout.get("images", [])[of_prompt:])
        return images
