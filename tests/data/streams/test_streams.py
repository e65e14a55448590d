"""Streams, as a user trains on them."""

import dataclasses
import itertools
import types

import grain
import numpy as np
import pytest

import trainer
from tests.tiny import tiny_llama
from tests.toy import (
    Linear,
    arrays,
    assert_close,
    assert_same,
    column,
    make_trainer,
    saved_steps,
    tiny_dpo,
    train_config,
    write_rows,
)
from trainer.core.microbatches import each_microbatch
from trainer.data import SFT, HeldOut, InMemory, ModelColumn, Stream, Text, VisionText
from trainer.data.feed import Launch
from trainer.data.sharing import Sharing
from trainer.data.streams import windows
from trainer.errors import ConfigError, DataError
from trainer.train.datasets import Datasets


def records(count=30):
    data = arrays(count)
    return [{"x": x, "y": y} for x, y in zip(data["x"], data["y"], strict=True)]


def numbers(stream, count):
    return np.concatenate([batch["n"] for batch in itertools.islice(stream, count)]).tolist()


def counting(start=0):
    return ({"n": n} for n in itertools.count(start))


def add_noise(record, rng):
    return {**record, "x": record["x"] + rng.normal(0, 0.1, 3)}


def test_an_endless_iterator_is_shuffled_in_windows_and_mixed_by_weight():
    stream = Stream(data=[counting(), counting(10**6)], weights=[3, 1], batch_size=4, shuffle_buffer=15)
    seen = numbers(stream, 20)
    first, second = [n for n in seen if n < 10**6], [n for n in seen if n >= 10**6]
    assert sorted(first) == list(range(60)) != first and sorted(first[:15]) == list(range(15)) and len(second) == 20


@pytest.mark.parametrize(
    ("data", "replays"),
    [(lambda: grain.MapDataset.source(records()).to_iter_dataset(), False), (lambda: lambda: iter(records()), True)],
)
def test_a_run_on_a_stream_resumes_bit_for_bit(data, replays, tmp_path, capsys):
    def train(**changes):
        stream = Stream(data=data(), batch_size=4, shuffle_buffer=7, transforms=[add_noise])
        return make_trainer(train_ds=stream, num_train_steps=20, **changes).train()[0]

    whole = train()
    assert "a source ended and was read again" in capsys.readouterr().out
    train(workdir=tmp_path, stop_after_steps=11)
    assert_same(train(workdir=tmp_path), whole)
    assert ("can't seek" in capsys.readouterr().out) == replays


@pytest.mark.end_to_end
def test_workers_change_nothing():
    streams = [
        Stream(data=records(), batch_size=4, transforms=[lambda record, rng: add_noise(record, rng)], num_workers=count)
        for count in (0, 1)
    ]
    one, other = ([batch["x"] for batch in itertools.islice(stream, 20)] for stream in streams)
    assert_same(one, other)
    assert len(np.unique(np.concatenate(one), axis=0)) == 80


@pytest.mark.parametrize("transforms", [[], [lambda record, rng: {**record, "noise": rng.normal()}]])
def test_held_out_records_are_never_trained_on(transforms):
    stream = Stream(data=[{"n": n} for n in range(40)], batch_size=4, transforms=transforms)
    train, held = HeldOut(share=0.25).take_from(stream.dataset)
    assert (
        sorted(numbers(stream.training_data(train).arrays(1), 15)) == sorted(2 * train.numbers.tolist())
        and len(held) == 10
    )


def test_a_stream_is_evaluated_on_whole(monkeypatch):
    monkeypatch.setattr(windows, "FIRST_ROWS", 5)
    run = make_trainer(eval_ds=Stream(data=iter(records()), batch_size=4))
    assert len(run.datasets.evals["eval"]) == 30
    rows = Text(source=({"text": f"row {n}"} for n in range(12)), streaming=True, batch_size=4)
    assert len(make_trainer(eval_ds=rows).datasets.evals["eval"]) == 12


def test_an_iterator_that_would_be_needed_twice_is_an_error():
    with pytest.raises(DataError, match="Give the function that makes it"):
        numbers(Stream(data=({"n": n} for n in range(windows.FIRST_ROWS + 1)), batch_size=1000), 3)


def test_a_model_column_is_the_same_from_a_table_and_from_a_stream(tmp_path):
    columns = {"before": ModelColumn(read=lambda preds, batch: preds["y"] + batch["y"], shape=(1,))}
    losses = {"fit": trainer.losses.L2(preds="preds.y", targets="batch.before")}
    common = {"batch_size": 4, "microbatch_size": 3, "shuffle": False}
    start = make_trainer(model=Linear()).init_state()
    data = arrays(30)
    by_hand = {**data, "before": Linear().apply(start.variables, data["x"])["y"] + data["y"]}
    expected, table, stream = (
        make_trainer(model=Linear(), train_ds=pipeline, train_losses=losses).train()[0].params
        for pipeline in (
            InMemory(data=by_hand, **common),
            InMemory(data=data, model_columns=columns, **common),
            Stream(data=records(), model_columns=columns, **common),
        )
    )
    assert_close([table, stream], [expected, expected])
    wrong = {"before": ModelColumn(read=lambda preds, batch: preds["y"][:, 0], shape=(1,))}
    with pytest.raises(ConfigError, match=r"model_columns.before: read returned shape \(3,\)"):
        make_trainer(train_ds=InMemory(data=data, model_columns=wrong, **common), train_losses=losses).train()


def test_text_is_read_only_as_far_as_it_is_needed_and_later_faults_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "FIRST_ROWS", 10)
    rows = [{"prompt": "Say", "completion": f" {n}" * (1 if n < 30 else 20)} for n in range(40)]
    with open(write_rows(tmp_path / "rows.jsonl", rows), "a") as file:
        file.write("{broken\n")
    pipeline = SFT(path=file.name, streaming=True, shuffle=False, shuffle_buffer=4, batch_size=5, max_length=32)
    batches = iter(pipeline)
    assert len(list(itertools.islice(batches, 8))) == 8 and len(pipeline.dataset) == 10
    with pytest.raises(DataError, match=r"rows.jsonl, line 41: not valid JSON"):
        next(batches)


@pytest.mark.parametrize("method", ["collator", "prepare", "feed"])
def test_a_subclass_whose_override_a_stream_would_skip_is_refused(method):
    mine = type("Mine", (trainer.data.SFT,), {method: lambda self, *arguments: None})
    with pytest.raises(ConfigError, match=f"Mine can't stream, since its `{method}`"):
        mine(source=[], batch_size=1, streaming=True)


@pytest.mark.end_to_end
def test_dpo_on_a_stream_equals_dpo_on_the_table_and_resumes(tiny_model, tmp_path, capsys):
    fields = [*tiny_dpo(tiny_model, tmp_path), "train_ds.shuffle=False", "num_train_steps=6", "log_metrics_every=1"]
    train_config("dpo", tmp_path / "table", *fields, "eval_ds=None")
    fields += ["train_ds.streaming=True", "train_ds.max_length=32", "train_ds.shuffle_buffer=5", "eval_ds=None"]
    train_config("dpo", tmp_path / "stream", *fields, "stop_after_steps=3")
    train_config("dpo", tmp_path / "stream", *fields)
    assert "train: a stream" in capsys.readouterr().out and saved_steps(tmp_path / "stream")[-1] == 6
    assert_close(column(tmp_path / "stream", "losses/dpo"), column(tmp_path / "table", "losses/dpo"))


def test_what_can_not_stream_says_so():
    with pytest.raises(ConfigError, match="VisionText can't stream"):
        VisionText(source=[], streaming=True, batch_size=1)

    class Reversing(Text):
        def learn_from(self, train):
            return dataclasses.replace(train, examples=list(train.examples)[::-1])

    with pytest.raises(ConfigError, match="Reversing can't stream, since its `learn_from`"):
        Datasets.load(Reversing(source=[{"text": "a"}], streaming=True, batch_size=1), None)
    with pytest.raises(ConfigError, match="streaming=True"):
        _ = Text(source=iter([{"text": "a"}]), batch_size=1).dataset
    with pytest.raises(ConfigError, match="set num_train_steps"):
        make_trainer(train_ds=Stream(data=records(), batch_size=4), num_train_steps=None, num_epochs=1).check()


def test_a_model_that_was_trained_on_an_iterator_predicts():
    run = make_trainer(train_ds=Stream(data=itertools.cycle(records()), batch_size=4, shuffle_buffer=3000))
    run.train()
    assert run.predict({"x": arrays(2)["x"]})["y"].shape == (2, 1)


@pytest.mark.slow
def test_workers_tokenize_the_rows_of_a_generator():
    def first_batch(num_workers):
        rows = ({"text": f"row {n}"} for n in range(5))
        return next(iter(Text(source=rows, streaming=True, batch_size=3, num_workers=num_workers)))

    assert_same(first_batch(1), first_batch(0))


def test_the_gaps_of_a_grain_filter_are_skipped():
    evens = grain.MapDataset.range(8).filter(lambda n: n % 2 == 0).map(lambda n: {"n": n})
    assert numbers(Stream(data=evens, batch_size=4, shuffle=False), 1) == [0, 2, 4, 6]


def test_a_token_that_the_model_lacks_stops_a_stream_where_it_comes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(windows, "FIRST_ROWS", 8)
    model = trainer.models.Decoder(pretrained=tiny_llama(tmp_path / "model", vocab_size=259))  # It has only bytes.
    rows = [{"text": "blue black" if n == 12 else f"{n}+{n}"} for n in range(20)]
    pipeline = Text(source=lambda: iter(rows), streaming=True, shuffle=False, batch_size=4, max_length=16)
    run = make_trainer(
        model=model,
        train_ds=pipeline,
        eval_ds=HeldOut(),
        train_losses={"lm": trainer.losses.CausalLM()},
        workdir=tmp_path / "run",
    )
    with pytest.raises(DataError, match="has vectors for only 259 tokens"):
        run.train()
    assert saved_steps(tmp_path / "run") == [2] and "as the same as a held-out example" in capsys.readouterr().out


def test_a_sorted_file_is_sampled_and_trained_on_from_all_over(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "FIRST_ROWS", 100)
    letters = "abcdefghij"
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"{letter}{n:20}"} for letter in letters for n in range(300)])

    def seen(**fields):
        pipeline = Text(path=path, streaming=True, shuffle_buffer=300, batch_size=64, **fields)
        ids = [each["input_ids"].ravel() for each in each_microbatch(next(iter(pipeline)))]
        return {row.text("text")[0] for row in pipeline.records()}, set(pipeline.decode(np.concatenate(ids)))

    first, trained = seen()
    assert first == set(letters) and len(trained & set("bcfghj")) >= 3
    first, trained = seen(shuffle_blocks=False)
    assert first == {"a"} and not trained & set("bcfghj")


def test_an_edit_further_on_is_noticed_and_a_copy_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "FIRST_ROWS", 5)

    def fingerprints(name, last):
        rows = [{"text": text} for text in [*"abcdefgh", last]]
        pipelines = (
            Text(path=write_rows(tmp_path / name, rows), streaming=True, shuffle=False, batch_size=2),
            Text(source=rows, streaming=True, batch_size=2),
        )
        return {pipeline.feed(pipeline.dataset).fingerprint for pipeline in pipelines}

    before = fingerprints("a.jsonl", "x")
    assert before == fingerprints("copy.jsonl", "x") and before.isdisjoint(fingerprints("a.jsonl", "y"))


def test_a_stream_goes_on_from_the_position_that_an_earlier_release_saved(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"row {n}"} for n in range(40)])
    pipeline = Text(path=path, streaming=True, shuffle_buffer=7, shuffle_blocks=False, batch_size=4)
    data = Datasets.load(pipeline, None)

    def batches(position, count):
        model = types.SimpleNamespace(shards=1, wanted_keys=frozenset(), sharing=Sharing())
        return list(data.feed.batches(Launch(position=position, updates=count, model=model)))

    stored = {
        "data": "b56b3c4aa6299162c5192cf5",
        "position": {"rows": "1bf68bbb5324feb54555ab68", "examples": 20, "places": [[[0, 14, [0, None, 14], 5], 1]]},
    }
    assert data.with_todays_hashes(stored | {"why_data_may_differ": ""})["data"] == data.fingerprint
    assert_same([b.arrays for b in batches(stored["position"], 3)], [b.arrays for b in batches({}, 8)[5:]])
