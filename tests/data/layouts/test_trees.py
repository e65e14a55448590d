import collections
import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from tests.forests import ancestors_by_lookback, numbered, parents_by_lookback, random_forest, tree_batcher, tree_rows
from trainer.core.microbatches import each_microbatch
from trainer.data.sharing import Sharing
from trainer.tokens import ancestry
from trainer.tokens.layout import pair_layout, sequence_layout
from trainer.tokens.mask import NO_WINDOW, Tokens, distance

SEEDS = st.integers(0, 10**6)


def targets_with_contexts(batch):
    """Each target's example, its branch, and the whole sequence that ends with it."""
    ancestors = ancestors_by_lookback(batch)
    return sorted(
        (
            batch["example_ids"][row, batch["segment_ids"][row, place] - 1],
            batch["branch_ids"][row, place],
            batch["input_ids"][row, ancestors[row, place]].tolist(),
            batch["positions"][row, ancestors[row, place]].tolist(),
        )
        for row, place in np.argwhere(batch["labels"] >= 0)
    )


def alone(example):
    return tree_rows([example], example.size)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(seed=SEEDS, count=st.integers(1, 20), width=st.sampled_from([48, 256]), shards=st.integers(1, 3))
def test_every_target_keeps_its_context_and_every_token_counts_its_examples(seed, count, width, shards):
    examples = random_forest(seed, count)
    batch = tree_rows(examples, width, shards=shards)
    assert targets_with_contexts(batch) == [
        target for each in examples for target in targets_with_contexts(alone(each))
    ]
    assert sorted(batch["example_ids"][batch["example_mask"]]) == list(range(count))

    uses = collections.Counter()
    for row, place in np.argwhere(batch["segment_ids"] != 0):
        uses[batch["positions"][row, place], batch["input_ids"][row, place]] += batch["uses"][row, place]
    tokens = (zip(each.tokens["positions"], each.tokens["input_ids"], strict=True) for each in examples)
    assert uses == collections.Counter(token for of_example in tokens for token in of_example)


@jax.jit
def on_the_device(batch):
    tokens, places = Tokens.of(batch), np.arange(batch["labels"].shape[1])
    open_tokens = ancestry.open_at(tokens, places, ancestry.most_open(batch))
    return distance(tokens, tokens) < NO_WINDOW, ancestry.parents(tokens), open_tokens


def assert_the_device_agrees(batch):
    mask, parents, open_tokens = jax.device_get(on_the_device(batch))
    np.testing.assert_array_equal(mask, ancestors_by_lookback(batch))
    np.testing.assert_array_equal(parents, parents_by_lookback(batch))
    for place, found in enumerate(open_tokens[0]):
        assert set(found) - {-1} == {parent for parent in parents[0, place:] if 0 <= parent < place}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(seed=SEEDS, count=st.integers(1, 16))
def test_the_mask_the_parents_and_the_open_tokens_follow_the_tree(seed, count):
    assert_the_device_agrees(tree_rows(random_forest(seed, count), 256, slots=16))


@pytest.mark.parametrize(
    "prompts", [[[0] * (n + 1) + [1] for n in range(16)], [[9, *map(int, f"{n:04b}")] for n in range(16)]]
)
def test_few_tokens_are_open_in_a_comb_and_in_a_full_binary_tree(prompts):
    assert_the_device_agrees(tree_rows(numbered(pair_layout(p, [5, 5], [6]) for p in prompts), 256, slots=16))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(seed=SEEDS, count=st.integers(1, 16))
def test_a_row_computes_each_distinct_start_of_a_prompt_once(seed, count):
    random = np.random.default_rng(seed)
    prompts = [random.integers(0, 2, random.integers(1, 9)).tolist() for _ in range(count)]
    examples = numbered(pair_layout(prompt, [1], [1, 0]) for prompt in prompts)
    batch = tree_batcher(examples, (256,))(examples)
    starts = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert batch.computed_tokens == batch.distinct_tokens == len(starts) + 3 * count
    assert batch.tokens == sum(map(len, prompts)) + 3 * count


def test_tokens_are_shared_only_if_their_other_columns_and_their_side_of_a_switch_agree():
    def computed(columns, **options):
        return tree_batcher(examples := numbered(columns), (64,), **options)(examples).computed_tokens

    short, long = (sequence_layout([1] * size, np.arange(size) >= 5) for size in (6, 7))
    assert computed([short, long]) == computed([short, long], length_switches=(5,)) == 8
    assert computed([short, long], length_switches=(6,)) == 13
    assert computed([short | {"weights": np.ones(6)}, long | {"weights": 1.0 * (np.arange(7) < 2)}]) == 11


def after_prefixes(prefixes, count=256, **fields):
    random = np.random.default_rng(0)
    prompts = [
        chr(65 + n % prefixes) * 600 + "".join(map(chr, random.integers(97, 123, 20 + n % 20))) for n in range(count)
    ]
    rows = [{"prompt": prompt, "completion": " yes"} for prompt in prompts]
    dataset = trainer.data.SFT(source=rows, **{"batch_size": 32} | fields).dataset
    return dataclasses.replace(dataset, sharing=Sharing(None))


@pytest.mark.parametrize(("prefixes", "shards"), [(1, 1), (3, 1), (1, 4), (4, 4)])
def test_rows_are_wide_enough_to_repeat_a_prefix_only_for_another_device(prefixes, shards):
    dataset = after_prefixes(prefixes)
    batches = [dataset.collator(shards)(numbers) for numbers in dataset.updates()[:30]]
    assert len({str(jax.tree.map(np.shape, batch.arrays)) for batch in batches}) == 1
    least = sum(batch.distinct_tokens + 600 * max(0, shards - prefixes) for batch in batches)
    if prefixes == shards:  # Each device has one prefix, and all wait for the one with the most examples.
        own = [np.bincount(numbers % prefixes, dataset.sizes[numbers] - 600) for numbers in dataset.updates()[:30]]
        least = sum(shards * (600 + tokens.max()) for tokens in own)
    assert sum(batch.positions for batch in batches) < 1.2 * least


def test_no_row_is_wider_than_a_given_microbatch_tokens():
    dataset = after_prefixes(1, microbatch_tokens=1024)
    batch = dataset.collator(1)(dataset.updates()[0])
    assert max(microbatch["labels"].shape[1] for microbatch in each_microbatch(batch.arrays)) <= 1024
    assert batch.computed_tokens < batch.tokens / 6


def test_a_row_beyond_the_limit_is_opened_only_for_an_example_that_needs_it():
    examples = numbered(pair_layout([n % 2] * 20, [n] * 4, [1]) for n in range(12))
    batcher = tree_batcher(examples, (32, 256))
    batch = dataclasses.replace(batcher, packer=dataclasses.replace(batcher.packer, limit=32))(examples)
    assert {microbatch["labels"].shape[1] for microbatch in each_microbatch(batch.arrays)} == {32}


def test_many_devices_share_what_a_few_examples_would_not():
    documents = np.random.default_rng(0).integers(0, 9999, (512, 60)).tolist()
    examples = numbered(pair_layout(documents[n % 512], [1], [2]) for n in range(1024))
    batcher = dataclasses.replace(tree_batcher(examples, (256,), shards=256), sharing=Sharing())
    assert batcher.suited_to([examples], Sharing(None))(examples).positions < 0.6 * 1024 * 62


def test_an_update_with_more_sequences_than_foreseen_gets_room_for_them():
    examples = random_forest(0, 20)
    batches = [tree_batcher(examples, (48,), slots=2)(examples[:count]) for count in range(1, 21)]
    counts = [sum(each["example_mask"].sum() for each in each_microbatch(batch.arrays)) for batch in batches]
    assert counts == list(range(1, 21))
    assert len({str(jax.tree.map(np.shape, batch.arrays)) for batch in batches}) <= 4
