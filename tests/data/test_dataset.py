import collections
import dataclasses
import types

import grain
import numpy as np
import pytest
from etils import epath

from trainer import Context
from trainer.data import HeldOut, InMemory, ModelColumn, Preference
from trainer.errors import DataError
from trainer.runs.migrations import _former_hashes
from trainer.train.datasets import Datasets


def numbers(count, start=0):
    return {"n": np.arange(start, start + count)}


def drawn(pipeline, updates, position=0):
    dataset = pipeline.dataset
    return [int(dataset.examples[n]["n"]) for update in dataset.updates(position)[:updates] for n in update]


def test_each_epoch_has_every_example_once_in_a_new_order():
    first, second = np.reshape(drawn(InMemory(data=numbers(10), batch_size=4), 5), (2, 10)).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert drawn(InMemory(data=numbers(3), batch_size=2, shuffle=False), 2) == [0, 1, 2, 0]


def test_a_mixture_follows_its_weights_and_resumes_exactly():
    mixture = InMemory(data=[numbers(7), numbers(50, start=100)], weights=[3, 1], batch_size=4)
    whole = drawn(mixture, 100)
    assert collections.Counter(n >= 100 for n in whole) == {False: 300, True: 100}
    assert drawn(mixture, 63, position=148) == whole[148:]


def test_going_on_after_200_000_batches_reads_only_the_next_one():
    class Counting:
        reads = 0

        def __len__(self):
            return 1000

        def __getitem__(self, number):
            self.reads += 1
            return {"n": number}

    dataset = InMemory(data=(source := Counting()), batch_size=8).dataset
    source.reads = 0
    batch = dataset.collator(1)(dataset.updates(200_000 * 8)[0])
    assert source.reads == 8 and batch.arrays["n"].tolist() == dataset.updates()[200_000].tolist()


def test_a_grain_source_serves_as_data():
    source = grain.MapDataset.range(5).map(lambda n: {"n": n * n})
    assert drawn(InMemory(data=source, batch_size=5, shuffle=False), 1) == [0, 1, 4, 9, 16]


def test_a_prompt_is_held_out_with_all_its_pairs():
    rows = [{"prompt": f"p{n % 10}", "chosen": f" a{n}", "rejected": " b"} for n in range(40)]
    train, held = HeldOut(share=0.2).take_from(Preference(source=rows, batch_size=2).dataset)
    assert (len(train), len(held)) == (32, 8) and not set(train.numbers % 10) & set(held.numbers % 10)
    with pytest.raises(DataError, match="too few"):
        HeldOut().take_from(Preference(source=rows[::10], batch_size=2).dataset)


@pytest.mark.parametrize("seed", range(20))
def test_one_common_prompt_is_never_held_out_and_other_draws_stay_as_they_were(seed):
    dataset = InMemory(data=numbers(200), batch_size=2, seed=seed).dataset
    _, held = HeldOut().take_from(dataclasses.replace(dataset, groups=np.maximum(np.arange(200), 179)))
    assert len(held) == 10 and held.numbers.min() >= 180
    _, held = HeldOut().take_from(dataclasses.replace(dataset, groups=np.arange(200) // 4))
    assert set(held.numbers // 4) == set(np.random.RandomState(seed).permutation(50)[:3])


def test_groups_that_are_all_far_over_the_share_are_refused():
    dataset = InMemory(data=numbers(200), batch_size=2).dataset
    with pytest.raises(DataError, match="too few to hold out about 10"):
        HeldOut().take_from(dataclasses.replace(dataset, groups=np.arange(200) // 100))


@pytest.mark.parametrize("transforms", [[], [lambda record: record]])
def test_an_edit_anywhere_in_a_list_is_noticed(transforms):
    def load(edited):
        return InMemory(
            data=[{"n": n * (n != edited)} for n in range(600)], transforms=transforms, batch_size=2
        ).dataset

    assert load(None).fingerprint == load(None).fingerprint != load(301).fingerprint
    # An earlier release saw only a sample.
    before, after = (Datasets.load(load(edited).pipeline, None) for edited in (None, 301))
    before, after = (_former_hashes(data.feed, data.by_split) for data in (before, after))
    assert before and before.keys() == after.keys()


def test_a_saved_model_column_is_reused_only_while_read_gives_the_same(tmp_path):
    calls, settings = [], {"scale": 2}
    model = types.SimpleNamespace(wanted_keys={"batch.y"}, shards=1, identity="", folder=epath.Path(tmp_path))
    model.replaced_by = lambda _: model
    model.apply = lambda batch, read: calls.append(1) or read(Context(batch=batch))
    column = ModelColumn(read=lambda preds, batch: batch["n"] * settings["scale"])
    pipeline = InMemory(data=numbers(6), model_columns={"y": column}, batch_size=2)

    def last_value_and_calls():
        calls.clear()
        return pipeline.prepare(pipeline.dataset, pipeline.dataset.once(), model).columns["y"][5], len(calls)

    assert [last_value_and_calls(), last_value_and_calls()] == [(10, 4), (10, 1)]
    settings["scale"] = 3
    assert last_value_and_calls() == (15, 4)
