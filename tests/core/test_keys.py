import dataclasses
from typing import Optional

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from trainer.core.keys import format_path, keys_of, lookup, parse_path
from trainer.errors import ConfigError


def test_lookup_goes_through_attributes_mappings_and_sequences():
    context = trainer.Context(preds=({"a.b": [5, 6]},), interms={"layer": {"out": (7,)}})
    assert lookup(context, 'preds[0]["a.b"][-1]') == 6
    assert lookup(context, "interms.layer.out") == lookup(context, "interms.layer.out[0]") == 7


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("batch.lables", "Did you mean 'labels'"),
        ("pred.y", "Did you mean 'preds'"),
        ("grads.w", "no value at this point"),
    ],
)
def test_a_wrong_key_gets_a_hint(key, message):
    with pytest.raises(ConfigError, match=message):
        lookup(trainer.Context(batch={"labels": 1}), key)


def test_key_fields_are_found_however_they_are_annotated():
    @dataclasses.dataclass
    class Fields:
        plain: trainer.Key = "a"
        optional: trainer.Key | None = "b"
        old_style: Optional[trainer.Key] = "c"  # noqa: UP045
        quoted: "trainer.Key | None" = "d"
        unset: trainer.Key | None = None
        text: str = "e"

    assert list(keys_of(Fields()).values()) == ["a", "b", "c", "d"]


@settings(max_examples=300, derandomize=True)
@given(st.text("ab.[]'\"0- ", max_size=12))
def test_any_text_is_refused_or_is_a_path_that_round_trips(text):
    try:
        path = parse_path(text)
    except ConfigError:
        return
    assert parse_path(format_path(path)) == path
