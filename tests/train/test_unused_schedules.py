import optax
import pytest

import trainer
from tests.toy import fit_loss, make_trainer
from trainer.errors import ConfigError
from trainer.train.unused_schedules import check_schedules_are_used

RATE = trainer.schedules.WarmupDecay(peak=0.1, total_steps=10)


@pytest.mark.parametrize(
    "user",
    [
        {"optimizer": optax.chain(optax.clip(1), trainer.optim.partition({"*": optax.adamw(RATE)}))},
        {"optimizer": optax.inject_hyperparams(optax.sgd)(RATE)},
        {"optimizer": optax.sgd(lambda step: 2 * RATE(step))},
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
