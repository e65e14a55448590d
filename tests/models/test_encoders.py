"""What the encoders refuse, and how a new head starts. `tests/parity` compares their numbers with transformers."""

import jax
import numpy as np
import pytest

from tests.tiny_bert import tiny_bert
from tests.tiny_encoders import tiny_encoder
from trainer.errors import ConfigError, ModelError
from trainer.models import SequenceClassifier, SpanPredictor
from trainer.tokens.spec import TokenSpec


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("roberta", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("roberta", {"is_decoder": True}, "is_decoder"),
        ("xlm-roberta", {"pad_token_id": None}, "pad_token_id"),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("modernbert", {"head_dim": 4}, "head_dim"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
        ("modernbert", {"local_rope_theta": None}, "rope_theta"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, changes, named, tmp_path):
    with pytest.raises(ModelError, match=named):
        SpanPredictor(pretrained=tiny_encoder(tmp_path, family, **changes)).check_tokens(TokenSpec())


def test_roberta_has_two_positions_fewer_than_its_table(tmp_path):
    model = SpanPredictor(pretrained=tiny_encoder(tmp_path, "roberta"))
    model.check_tokens(TokenSpec(max_length=512))
    with pytest.raises(ConfigError, match="max_length=513 is more than the 512 positions"):
        model.check_tokens(TokenSpec(max_length=513))


@pytest.mark.parametrize(("problem", "probability"), [("multi_label_classification", 0.1), ("regression", 0.5)])
def test_a_new_head_for_several_labels_expects_about_one(problem, probability, tmp_path):
    model = SequenceClassifier(pretrained=tiny_bert(tmp_path), labels=list("abcdefghi"), problem_type=problem)
    batch = dict.fromkeys(
        ["input_ids", "positions", "token_type_ids", "segment_ids", "example_mask"], np.ones((1, 2), np.int32)
    )
    bias = jax.jit(lambda: model.init(jax.random.key(0), batch)["params"]["classifier"]["bias"])()
    np.testing.assert_allclose(jax.nn.sigmoid(bias), probability, rtol=1e-6)
