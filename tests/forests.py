"""Draws examples that start alike in many ways, and lays them out as trees."""

import numpy as np

from trainer.core.microbatches import each_microbatch
from trainer.data import Example
from trainer.data.layouts.batcher import Batcher
from trainer.data.layouts.packing import Packer
from trainer.data.layouts.rows import PackedRows
from trainer.data.sharing import Sharing
from trainer.tokens.layout import group_layout, sequence_layout


def random_prompts(random, count, vocab_size, step):
    """Each is any start of an earlier one, with up to `step` more tokens."""
    prompts = [[]]
    for _ in range(count):
        earlier = prompts[random.integers(len(prompts))]
        kept = earlier if random.random() < 0.5 else earlier[: random.integers(len(earlier) + 1)]
        prompts.append(kept + random.integers(0, vocab_size, random.integers(step + 1)).tolist())
    return prompts[1:]


def random_forest(seed, count, vocab_size=3, step=3):
    """Sequences with targets here and there, pairs and groups. With so few tokens, many also agree by chance."""
    random, columns = np.random.default_rng(seed), []
    for prompt in random_prompts(random, count, vocab_size, step):
        sides = [random.integers(0, vocab_size, random.integers(1, step + 1)).tolist() for _ in range(3)]
        if kind := random.integers(3):
            columns.append(group_layout(prompt, sides[: kind + 1]))
        else:
            is_target = [False] * len(prompt) + (random.random(len(sides[0])) < 0.7).tolist()
            columns.append(sequence_layout(prompt + sides[0], is_target))
    return numbered(columns)


def numbered(columns):
    return [Example(tokens=tokens).with_values(example_ids=np.int32(n)) for n, tokens in enumerate(columns)]


def tree_batcher(examples, widths, shards=1, length_switches=(), slots=None):
    packer = Packer(
        widths=widths,
        limit=widths[-1],
        shards=shards,
        batch_size=slots or len(examples),
        smallest=1,
        largest=widths[-1],
    )
    layout, sharing = PackedRows(), Sharing(None, length_switches)
    return Batcher(packer=packer, pack=layout.pack, token_mask=layout.token_mask, like=examples[0], sharing=sharing)


def tree_rows(examples, width, **options):
    """All rows of the examples' trees, as one microbatch."""
    microbatches = list(each_microbatch(tree_batcher(examples, (width,), **options)(examples).arrays))
    return {name: np.concatenate([microbatch[name] for microbatch in microbatches]) for name in microbatches[0]}


def parents_by_lookback(batch):
    """The place of each token's parent, or -1. The mask doesn't read `lookback`, so this is a second opinion."""
    places = np.indices(batch["lookback"].shape)[1]
    return np.where((batch["segment_ids"] != 0) & (batch["positions"] > 0), places - batch["lookback"], -1)


def ancestors_by_lookback(batch):
    """`[R, W, W]`: marks each real token and its ancestors."""
    parents = parents_by_lookback(batch)
    marked = np.zeros((*parents.shape, parents.shape[1]), bool)
    for row, place in np.argwhere(batch["segment_ids"] != 0):
        if parents[row, place] >= 0:
            marked[row, place] = marked[row, parents[row, place]]
        marked[row, place, place] = True
    return marked
