"""What Gemma 4 needs beyond the comparisons that every family gets."""

import json

import pytest

from tests.families.gemma import SMALL
from trainer.errors import ModelError
from trainer.models import Decoder
from trainer.models.decoder.cache import empty_cache


def model_with(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SMALL | changes))
    return Decoder(pretrained=str(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"vocab_size_per_layer_input": 40}, "vocab_size_per_layer_input=40"),
        ({"num_kv_shared_layers": 4}, "leaves no full_attention layer"),
        ({"num_kv_shared_layers": 9}, "leaves no sliding_attention layer"),
        ({"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "differs among the sliding_attention layers"),
    ],
)
def test_what_is_not_implemented_is_named(changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        _ = model_with(tmp_path, **changes).architecture


def test_layers_that_reuse_keys_have_no_cache(tmp_path):
    cache = empty_cache(model_with(tmp_path).architecture, 3, 7, "float32")
    assert {kind: held.keys.shape for kind, held in cache.items()} == {
        "local": (2, 3, 2, 7, 4),
        "global": (1, 3, 2, 7, 8),
    }
