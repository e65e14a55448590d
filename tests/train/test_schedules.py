import math

import optax
import pytest

import trainer
from tests.toy import fit_loss, make_trainer
from trainer.errors import ConfigError
from trainer.train.datasets import Datasets
from trainer.train.plan import check_schedules_are_used

RATE = trainer.schedules.WarmupDecay(peak=0.1, total_steps=10)


class Doubled:
    def __call__(self, step):
        return 2 * RATE(step)


@pytest.mark.parametrize(
    "user",
    [
        {"optimizer": optax.chain(optax.clip(1), trainer.optim.partition({"*": optax.adamw(RATE)}))},
        {"optimizer": optax.inject_hyperparams(optax.sgd)(RATE)},
        {"optimizer": optax.sgd(lambda step: 2 * RATE(step))},
        {"optimizer": optax.sgd(Doubled())},
        {"train_losses": {"fit": fit_loss(weight=RATE)}},
    ],
)
def test_a_schedule_is_refused_only_if_nothing_holds_it(user):
    other = optax.linear_schedule(1, 0, 10)
    with pytest.raises(ConfigError, match=r"nothing uses schedules\.other"):
        check_schedules_are_used(make_trainer(schedules={"rate": RATE, "other": other}, **user))


def test_a_config_whose_optimizer_was_replaced_is_refused():
    cfg = trainer.config.load("tests/toy_config.py")
    cfg.schedules = {"rate": trainer.config.load("lm").schedules["learning_rate"]}
    with pytest.raises(ConfigError, match=r"nothing uses schedules\.rate"):
        trainer.config.build(cfg).check()
    cfg.optimizer.learning_rate = cfg.ref.schedules["rate"]
    check_schedules_are_used(trainer.config.build(cfg))


def by_epochs(*overrides):
    return trainer.config.override(trainer.config.load("tests/toy_config.py"), ["num_train_steps=None", *overrides])


def test_any_field_can_refer_to_the_length_and_the_data_is_loaded_once(monkeypatch):
    loads, load = [], Datasets.load
    monkeypatch.setattr(Datasets, "load", lambda *data: loads.append(data) or load(*data))
    cfg = by_epochs("num_epochs=2", "schedules.rate=optax.linear_schedule(1.0, 0.0, cfg.ref.num_train_steps)")
    cfg.log_metrics_every = cfg.ref.num_train_steps // 2
    trainer.config.override(cfg, ["evals.eval.every=cfg.ref.log_metrics_every"])
    run = trainer.config.build(cfg)
    steps = run.total_steps
    assert steps == math.ceil(2 * len(run.datasets.train) / run.train_ds.batch_size) and len(loads) == 1
    assert run.num_train_steps is None and run.log_metrics_every == run.evals["eval"].every == steps // 2
    assert run.schedules["rate"](steps - 1) == pytest.approx(1 / steps, rel=1e-4)
    assert trainer.config.build(cfg, "log_metrics_every") == steps // 2


def test_the_data_cannot_refer_to_the_length_that_it_decides():
    with pytest.raises(ConfigError, match="cycle: num_train_steps -> train_ds -> num_train_steps"):
        trainer.config.build(by_epochs("num_epochs=2", "train_ds.batch_size=cfg.ref.num_train_steps"))
