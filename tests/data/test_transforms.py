"""Transforms and workers, on arrays and on tokens."""

import dataclasses
import itertools
import os
import random
import re
import threading

import grain
import numpy as np
import pytest

import trainer
from tests.toy import arrays, assert_same, make_trainer, write_rows
from trainer.core.microbatches import each_microbatch
from trainer.data import SFT, Dataset, HeldOut, InMemory, Pipeline, Preference, Text
from trainer.data.feed import Launch
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError, DataError

NUMBERS = {"n": np.arange(6)}


def noise(record, rng):
    return {**record, "noise": rng.random()}


class IsEven(grain.transforms.Filter):
    def filter(self, element):
        return element["n"] % 2 == 0


class Double(grain.transforms.Map):
    def map(self, element):
        element["n"] *= 2
        return element


class Noise(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return noise(element, rng)


def take(pipeline, count, key):
    return np.concatenate([batch[key] for batch in itertools.islice(pipeline, count)])


def test_grains_transforms_and_plain_functions_run_in_order():
    transforms = [IsEven(), Double(), lambda record, add=1: {"n": -record["n"] - add}]
    pipeline = InMemory(data=NUMBERS, transforms=transforms, batch_size=3, shuffle=False)
    assert take(pipeline, 2, "n").tolist() == [-1, -5, -9, -1, -5, -9]
    assert pipeline.dataset.notes == ("3 dropped by transforms[0] (IsEven) (first: record 1)",)


@pytest.mark.parametrize("transform", [noise, Noise(), lambda record, generator: noise(record, generator)])
def test_draws_differ_by_epoch_record_and_seed_but_not_by_batch_size(transform):
    pipeline = InMemory(data=NUMBERS, transforms=[transform], batch_size=6)
    draws = take(pipeline, 3, "noise")
    assert len(set(draws)) == 18
    np.testing.assert_array_equal(take(dataclasses.replace(pipeline, batch_size=2), 9, "noise"), draws)
    assert set(draws).isdisjoint(take(dataclasses.replace(pipeline, seed=1), 3, "noise"))


def test_a_transform_that_writes_into_its_record_leaves_the_data_alone():
    def shift(record):
        record["x"] += 1
        return record

    pipeline = InMemory(data={"x": np.zeros((2, 3))}, transforms=[shift], batch_size=2)
    assert (take(pipeline, 3, "x") == 1).all()


def test_held_out_data_gets_no_random_transform_and_a_pipeline_of_its_own_gets_fixed_draws():
    pipeline = InMemory(data=NUMBERS, transforms=[noise, Double()], batch_size=6)
    _, held = HeldOut(share=0.5).take_from(pipeline.dataset)
    batch = held.collator(1)(held.once()[0]).arrays
    assert list(batch) == ["n"] and batch["n"].tolist() == (2 * held.numbers).tolist()
    first, second = (pipeline.dataset.collator(1)(pipeline.dataset.once()[0]).arrays for _ in range(2))
    np.testing.assert_array_equal(first["noise"], second["noise"])


def test_a_pipeline_of_ones_own_gets_transforms_too():
    class Own(Pipeline):
        def load(self):
            return Dataset(pipeline=self, examples=[{"n": 1}], parts=(np.arange(1),), fingerprint="own")

        collator = InMemory.collator
        data = microbatch_size = None

    assert len(set(take(Own(transforms=[noise], batch_size=2), 2, "noise"))) == 4


def test_a_grain_random_map_as_data_draws_anew_in_each_epoch():
    data = grain.MapDataset.range(4).map(lambda n: {"n": n}).random_map(noise, seed=0)
    pipeline = InMemory(data=data, batch_size=4, shuffle=False)
    assert take(pipeline, 3, "noise").tolist() == [record["noise"] for record in data.repeat(3)]
    with pytest.raises(DataError, match="endless"):
        InMemory(data=data.repeat(), batch_size=4).load()
    with pytest.raises(DataError, match="Put the filter in `transforms`"):
        InMemory(data=data.filter(IsEven()), batch_size=4).load()
    with pytest.raises(ConfigError, match="no record can be held out"):
        HeldOut().take_from(InMemory(data=data.shuffle(0), batch_size=4).dataset)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (noise, "must be a list"),
        ([Noise], "is a class"),
        ([grain.transforms.Batch(2)], r"transforms\[0\] \(Batch\) must be f\(record\)"),
        ([noise, IsEven()], "Put filters first"),
        ([lambda record: None], "record 0: .* returned None"),
        ([lambda record: bool(record["n"])], "use a grain.transforms.Filter"),
        ([lambda record: record["m"]], r"record 0: .* raised KeyError: 'm' \(.*test_transforms.py, line"),
        ([lambda record: {"n": random.random()}], "two different results"),
    ],
)
def test_a_mistake_is_reported_when_the_data_is_loaded(transforms, message):
    with pytest.raises((ConfigError, DataError), match=message):
        InMemory(data=NUMBERS, transforms=transforms, batch_size=2).load()


def test_another_transform_is_other_data():
    def fingerprint(transform):
        pipeline = InMemory(data=NUMBERS, transforms=[transform], batch_size=2)
        return pipeline.feed(pipeline.dataset).fingerprint

    others = [noise, lambda r, rng: {**r, "noise": rng.normal()}, Double(), lambda r: r]
    assert len(set(map(fingerprint, others))) == 4 and fingerprint(noise) == fingerprint(Noise())


CONFIG = """
from trainer import config

with config.imports():
    import trainer


def stutter(row, rng):
    return {"text": row["text"] + "!" * rng.integers(40)}


def get_config():
    cfg = config.load("lm")
    rows = [{"text": f"row {n}"} for n in range(6)]
    cfg.train_ds = trainer.data.Text(source=rows, transforms=[stutter], batch_size=4, max_length=64)
    cfg.model.width, cfg.model.depth, cfg.num_train_steps, cfg.eval_ds = 16, 1, 6, None
    return cfg
"""


@pytest.mark.end_to_end
def test_workers_make_the_same_batches_with_a_transform_from_a_config_file(tmp_path):
    (tmp_path / "stutter.py").write_text(CONFIG)
    pipeline = trainer.config.build(trainer.config.load(tmp_path / "stutter.py")).train_ds

    def batches(workers):
        own = dataclasses.replace(pipeline, num_workers=workers)
        launch = Launch(
            position={"examples_consumed": 8}, updates=5, model=type("Model", (), {"shards": 1, "sharing": Sharing()})()
        )
        return [(b.arrays, b.resume_at) for b in itertools.islice(own.feed(own.dataset).batches(launch), 5)]

    assert_same(batches(2), batches(0))


def test_what_cannot_be_sent_to_a_worker_is_an_error():
    lock = threading.Lock()
    pipeline = InMemory(data=NUMBERS, transforms=[lambda record: lock and record], num_workers=1, batch_size=2)
    launch = Launch(position={}, updates=2, model=type("Model", (), {"shards": 1, "sharing": Sharing()})())
    with pytest.raises(ConfigError, match=r"num_workers .* cannot pickle"):
        next(pipeline.feed(pipeline.dataset).batches(launch))


def test_an_augmented_run_resumes_bit_for_bit(tmp_path):
    def jitter(record, rng):
        return {**record, "x": record["x"] + rng.normal(size=3).astype(np.float32)}

    data = InMemory(data=arrays(10), transforms=[jitter], batch_size=4)
    whole, _ = make_trainer(train_ds=data, workdir=tmp_path / "whole").train()
    make_trainer(train_ds=data, workdir=tmp_path / "parts", stop_after_steps=4).train()
    resumed, _ = make_trainer(train_ds=data, workdir=tmp_path / "parts").train()
    assert_same(whole.params, resumed.params)


def texts(pipeline, updates):
    """The text of each example in the batches."""
    found = []
    for batch in itertools.islice(pipeline, updates):
        for arrays_ in each_microbatch(batch):
            for ids, segments in zip(arrays_["input_ids"], arrays_["segment_ids"], strict=True):
                found += [pipeline.decode(ids[segments == n]) for n in range(1, segments.max() + 1)]
    return [re.sub("<.*?>", "", text) for text in found]


def test_rows_are_transformed_before_they_are_tokenized_and_random_ones_in_every_epoch(tmp_path):
    class IsShort(grain.transforms.Filter):
        def filter(self, element):
            return len(element["text"]) < 3

    def repeat(row, rng):
        return {"text": row["text"] * int(rng.integers(1, 30))}

    path = write_rows(tmp_path / "a.jsonl", [{"body": text} for text in ("a", "long", "b", "c")])
    transforms = [IsShort(), repeat, lambda row: {"text": row["text"].upper()}]
    pipeline = Text(path=path, columns={"text": "body"}, transforms=transforms, batch_size=3)
    drawn = texts(pipeline, 8)
    assert sorted(text[0] for text in drawn) == sorted("ABC" * 8) and len(set(drawn)) > 16
    assert pipeline.dataset.notes[1] == f"1 dropped by transforms[0] (IsShort) (first: {path}, line 2)"
    for held_out in (HeldOut(), HeldOut(path=path)):
        _, held = held_out.take_from(pipeline.dataset)
        assert set(held.once()[0]) <= {0, 1, 2} and {held.examples[n].size for n in held.numbers} == {2}


def test_every_window_of_a_draw_is_reached():
    longer = Text(source=[{"text": "ab"}], transforms=[lambda r, rng: {"text": "abcdef"}], max_length=3, batch_size=1)
    assert set(texts(longer, 30)) == {"abc", "cde", "ef"}
    with pytest.raises(ConfigError, match=r"source\[0\] gives 50 examples"):
        dataclasses.replace(longer, source=[{"text": "ab" * 50}]).load()


def test_a_random_transform_can_not_be_combined_with_reference_scores():
    rows = [{"prompt": "a", "chosen": " b", "rejected": " c"}]
    pipeline = Preference(source=rows, transforms=[lambda row, rng: row], batch_size=1)
    model = type("Model", (), {"wanted_keys": {"batch.reference_log_probs"}, "shards": 1, "step_columns": ()})()
    with pytest.raises(ConfigError, match="reference_log_probs is computed once"):
        pipeline.prepare(pipeline.dataset, [], model)


def test_a_draw_that_leaves_no_example_is_made_again_and_a_row_that_never_has_one_is_dropped():
    def mask(row, rng):
        return {"text": "MASKED" if row["text"] == "secret" and rng.random() < 0.1 else ""}

    pipeline = Text(source=[{"text": "secret"}, {"text": "never"}], transforms=[mask], batch_size=1)
    assert texts(pipeline, 100) == ["MASKED"] * 100
    assert "1 dropped: the random transforms left no example in 32 draws (first: source[1])" in pipeline.dataset.notes


def test_the_cache_follows_what_a_transform_gives(tmp_path, monkeypatch):
    def sign(row):
        return {**row, "completion": row["completion"] + os.environ["SIGNATURE"] * (row["prompt"] == "99")}

    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(n), "completion": "b"} for n in range(100)])
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    made = []
    for signature in "!?!":
        monkeypatch.setenv("SIGNATURE", signature)
        made.append(texts(SFT(path=path, transforms=[sign], batch_size=1, shuffle=False), 100)[-1])
    assert made == ["99b!", "99b?", "99b!"] and len(list(tmp_path.glob("examples/*/index.npy"))) == 2
