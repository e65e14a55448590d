"""Callbacks, weight averaging, profiles and utilization."""

import json

import jax
import numpy as np
import pytest

import trainer
from tests.toy import Mlp, arrays, assert_close, column, make_trainer
from trainer.checkpoints import Checkpointer


class Recording(trainer.Callback):
    def __init__(self):
        self.events, self.params = [], []

    def on_step(self, step, state, aux):
        self.events.append(f"step {step}")
        self.params.append(jax.tree.map(np.array, state.params))

    def on_evaluation(self, step, name, values):
        self.events.append(f"{name} {step} {sorted(values)}")

    def on_save(self, step, folder):
        self.events.append(f"saved {step} {folder.exists()}")

    def on_end(self):
        self.events.append("end")


def test_callbacks_hear_of_steps_evaluations_and_complete_saves(tmp_path):
    ds, saving = trainer.data.InMemory(data=arrays(), batch_size=20), Checkpointer(save_interval_steps=2)
    make_trainer(
        workdir=tmp_path, eval_ds=ds, num_train_steps=3, checkpointer=saving, callbacks=[heard := Recording()]
    ).train()
    evaluated = "eval 3 ['losses/fit', 'losses/total']"
    assert heard.events == ["step 1", "step 2", "step 3", "saved 2 True", evaluated, "saved 3 True", "end"]


def test_the_average_of_the_weights_survives_a_restart_and_is_what_is_evaluated(tmp_path):
    data, heard = arrays(), Recording()
    fields = {"workdir": tmp_path, "eval_ds": trainer.data.InMemory(data=data, batch_size=20), "callbacks": [heard]}
    for _ in range(2):
        state, _ = make_trainer(**fields, ema_decay=0.8, stop_after_steps=5).train()
    expected = jax.tree.map(lambda *steps: np.average(steps, 0, 0.8 ** np.arange(10)[::-1]), *heard.params)
    assert_close(state.ema, expected)
    errors = Mlp().apply({"params": expected}, data["x"], train=False)["y"] - data["y"]
    assert_close(column(tmp_path, "losses/fit", "eval"), [(errors**2).mean()])


def test_chosen_steps_are_profiled(tmp_path):
    make_trainer(workdir=tmp_path, profile_steps=(2, 3)).train()
    assert len(list(tmp_path.glob("tensorboard/profile/**/*.xplane.pb"))) == 1


@pytest.mark.end_to_end
def test_utilization_is_the_needed_flops_over_time_and_peak(tmp_path):
    model = trainer.models.Decoder(width=8, depth=1, heads=2, mlp_width=16, vocab_size=300)
    ds = trainer.data.Text(source=[{"text": "abc"}], batch_size=1)
    fields = {"train_losses": {"lm": trainer.losses.CausalLM()}, "num_train_steps": 1, "peak_flops": 1e6}
    make_trainer(workdir=tmp_path, model=model, train_ds=ds, **fields).train()
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    # 4 tokens through 4 attention and 3 MLP matrices, 3 of them scored, and 10 pairs of a query and a key.
    flops = 6 * (4 * (4 * 8 * 8 + 3 * 8 * 16) + 3 * 8 * 300 + 10 * 2 * 8)
    assert row["perf/flops_utilization"] == pytest.approx(flops / row["perf/step_seconds"] / 1e6)
