"""`history`, `restore` and `predict` of a Trainer that is built in Python, with a model of arrays."""

import asyncio
import concurrent.futures
import json

import flax.linen as nn
import numpy as np
import pytest

import trainer
from tests.toy import Mlp, arrays, assert_close, assert_same, logged, make_trainer
from trainer.checkpoints import Checkpointer
from trainer.errors import ConfigError, DataError

X = arrays(7, seed=3)["x"]  # No multiple of the batch size.


def by_hand(params, x=X):
    hidden = np.tanh(x @ params["body"]["kernel"] + params["body"]["bias"])
    return {"y": hidden @ params["head"]["kernel"] + params["head"]["bias"]}


def with_best(workdir, **changes):
    """The highest loss counts as the best, so the best step is the first that was evaluated."""
    best = Checkpointer(keep_last=1, best_metric="eval/losses/total", best_mode="max")
    evals = {"eval": trainer.Evaluator(ds=trainer.data.InMemory(data=arrays(), batch_size=20), every=5)}
    return make_trainer(workdir=workdir, checkpointer=best, evals=evals, freeze=["head"], ema_decay=0.5, **changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A Trainer that has not trained, for the directory of one that has, and the last state of that one."""
    workdir = tmp_path_factory.mktemp("run")
    return with_best(workdir), with_best(workdir).train()[0]


@pytest.fixture(scope="module")
def in_memory():
    run = make_trainer(model=Mlp(dropout=0.5), num_train_steps=3)
    run.train()
    return run, run.train()[0]


def test_the_history_is_what_was_logged(saved, in_memory):
    history = saved[0].history()
    untimed = [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in history]
    assert untimed == logged(saved[0].workdir, None) and len(history) == 12
    assert [row["step"] for row in json.loads(json.dumps(in_memory[0].history()))] == [1, 2, 3]
    assert make_trainer().history() == []


def test_restore_gives_the_last_a_numbered_or_by_default_the_best_state(saved, in_memory):
    run, last = saved
    assert_same(run.restore("last"), last)
    assert run.restore().step == 5
    assert [int(run.restore(step).step) for step in ("best", np.int64(10), 0)] == [5, 10, 0]
    assert run.evaluate("best")["eval"]["losses/total"] == logged(run.workdir, "eval")[0]["losses/total"]
    assert_same(in_memory[0].restore(), in_memory[1])


def test_predict_uses_the_averaged_weights_of_the_chosen_step(saved):
    run, last = saved
    assert_close(run.predict({"x": X}, step="last"), by_hand(last.for_inference.all_params))
    best = run.restore("best")
    for step in (None, "best", best):
        assert_close(run.predict(X, step=step), by_hand(best.for_inference.all_params))


def test_every_form_of_input_gives_the_same_without_dropout(in_memory, tmp_path):
    run, state = in_memory
    rows = [{"id": f"row {n}", "x": x} for n, x in enumerate(X.tolist())]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "rows.csv").write_text("id,x\n" + "".join(f'{row["id"]},"{row["x"]}"\n' for row in rows))

    class Frame:
        columns = ("x",)

        def __getitem__(self, name):
            return X

    for inputs in (X, rows, iter(rows), arrays(7, seed=3), Frame(), tmp_path / "rows.jsonl", f"{tmp_path}/*.csv"):
        assert_close(run.predict(inputs), by_hand(state.params))


def test_a_model_of_the_whole_batch_gets_the_fixed_transforms_and_its_statistics():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, batch, train):
            y = nn.Dense(1, name="head")(nn.BatchNorm(not train, momentum=0.5, name="norm")(batch["x"]))
            return {"y": y, "penalty": (y**2).mean()}

    def doubled(record):
        return record | {"x": record["x"] * 2}

    noise = [doubled, lambda record, rng: record | {"x": record["x"] + rng.normal(size=3)}]
    run = make_trainer(model=Normed(), train_ds=trainer.data.InMemory(data=arrays(), batch_size=4, transforms=noise))
    state = run.train()[0]
    wanted = Normed().apply({"params": state.params, **state.collections}, {"x": 2 * X}, train=False)["y"]
    assert_close(run.predict([{"x": x} for x in X.tolist()]), {"y": wanted, "penalty": None})


def test_it_all_works_on_a_thread_with_a_running_event_loop(tmp_path):
    async def cell():
        run = make_trainer(workdir=tmp_path, num_train_steps=2, stop_after_steps=1)
        run.train()
        first = run.predict(X)
        state = run.train()[0]
        assert_same(run.restore(), state)
        assert_close(run.predict(X), by_hand(state.params))
        assert not np.allclose(first["y"], run.predict(X)["y"]) and len(run.history()) == 2

    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(asyncio.run, cell()).result()


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (X[:, :2], {}, r"inputs\[0\]: 'x' has the shape \(2,\), and had \(3,\) in training"),
        ([{"x": [1, 2, 3]}, {"X": [1, 2, 3]}], {}, r"inputs\[1\]: the model reads 'x', which is missing"),
        ([{"x": "abc"}], {}, "should be a number"),
        ({"x": X, "y": X[:2]}, {}, "one length"),
        ({"x": 1.0}, {}, "Put one row in a list"),
        ([], {}, "no rows"),
        (3, {}, "inputs must be a path"),
        ("a fine film", {}, "put it in a list"),
        (X, {"temperature": 1.0}, "generating text"),
        (X, {"stpe": 1}, "no option 'stpe'"),
        (X, {"step": 2}, "only the last step, 3"),
        (X, {"step": "first"}, 'a number, "best", "last" or None'),
        (X, {"step": "best"}, "without checkpointer.best_metric"),
    ],
)
def test_mistakes_are_named(in_memory, inputs, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        in_memory[0].predict(inputs, **options)


def test_there_must_be_a_trained_model(tmp_path):
    with pytest.raises(ConfigError, match=r"call train\(\) first"):
        make_trainer().predict(X)
    with pytest.raises(ConfigError, match="has no checkpoint"):
        make_trainer(workdir=tmp_path / "none").restore()
    assert not list(tmp_path.iterdir())
