import jax
import numpy as np
import pytest

from trainer.errors import ConfigError
from trainer.losses import (
    LossConfig,
    LossMetrics,
    SpecialLossNormalizingFactor,
    convert_special_loss_normalizing_factor_to_enum,
)


@pytest.mark.parametrize("factor", [None, 2, "average_per_sequence", SpecialLossNormalizingFactor(2)])
def test_config_round_trips(factor):
    config = LossConfig(loss_normalizing_factor=factor, z_loss=0.5, num_classification_labels=3)
    assert LossConfig.from_json(config.to_json()) == LossConfig.from_dict(config.to_dict()) == config


def test_aliases_follow_each_other():
    config = LossConfig(num_classification_labels=3, problem_type="regression")
    assert (config.num_labels, config.classification_problem_type) == (3, "regression")
    assert config.replace(num_labels=5) == LossConfig(num_labels=5, problem_type="regression")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_labels": 2, "num_classification_labels": 3}, "conflicts"),
        ({"reduction": "meen"}, "Did you mean 'mean'"),
        ({"problem_type": "regresion"}, "Did you mean 'regression'"),
        ({"label_smoothing": 1.5}, "between 0 and 1"),
        ({"z_loss": float("nan")}, "z_loss"),
        ({"loss_normalizing_factor": 0}, "above 0"),
        ({"loss_normalizing_factor": "tokens"}, "AVERAGE_PER_SEQUENCE"),
        ({"zloss": 1}, "Did you mean 'z_loss'"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        LossConfig.from_dict(fields)


def test_factor_names_in_any_case():
    assert convert_special_loss_normalizing_factor_to_enum("Num_Total_Target_Tokens").value == 2


def test_metrics_round_trip():
    metrics = LossMetrics(loss=np.float32(0.1), chosen_rewards=np.array([1.0, 2.0]), grad_norms={"a": {"b": 3.0}})
    for copy in (LossMetrics.from_json(metrics.to_json()), LossMetrics.from_dict(metrics.to_dict())):
        jax.tree.map(np.testing.assert_array_equal, copy, metrics)
