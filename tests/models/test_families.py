"""What must hold for every decoder family, and needs no torch to check."""

import copy
import dataclasses
import inspect
import json
import pathlib
import re

import pytest
import transformers

from tests.families import CASES
from trainer.core import trees
from trainer.errors import DataError, ModelError
from trainer.models import Decoder
from trainer.models.decoder.families import FAMILIES, architecture_of

# Patterns for the settings that any family may leave unread. A case's `harmless` has those of one family.
HARMLESS = (
    *("use_cache", "output_router_logits", "initializer_range", "pretraining_tp"),  # How to run or to initialize.
    *("*_dropout", "*_pdrop"),  # Dropout is always off.
    *("bos_token_id", "eos_token_id"),  # The tokenizer and the sampler read these.
    *("use_sliding_window", "max_window_layers"),  # The config class turns these into the window and `layer_types`.
)


def config_of(case, **changes):
    return transformers.AutoConfig.for_model(**copy.deepcopy(case.config | changes)).get_text_config()


def cases_of(model_type):
    """Those whose model, or text model, has this type."""
    return [
        case for case in CASES.values() if case.config.get("text_config", case.config).get("model_type") == model_type
    ]


def settings_of(config_class):
    """The class's own fields, and the optional settings that the model's code looks for."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    fields -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    file = pathlib.Path(inspect.getfile(config_class))
    code = file.with_name(file.name.replace("configuration", "modeling")).read_text()
    return fields | set(re.findall(r'getattr\(\s*(?:self\.)?config, "(\w+)"', code))


def forgotten_settings(model_type, monkeypatch):
    """The settings that the family neither reads nor refuses in any of its cases, and that aren't known as harmless."""
    configs, read = [config_of(case) for case in cases_of(model_type)], set()
    config_class = type(configs[0])
    get = config_class.__getattribute__
    with monkeypatch.context() as patch:
        patch.setattr(config_class, "__getattribute__", lambda self, name: read.add(name) or get(self, name))
        for config in configs:
            architecture_of(config)
    harmless = [*HARMLESS, *(pattern for case in cases_of(model_type) for pattern in case.harmless)]
    aliases = config_class.attribute_map
    unread = {aliases.get(name, name) for name in settings_of(config_class)} - {aliases.get(n, n) for n in read}
    return sorted(name for name in unread if not trees.matches(name, harmless))


def test_every_family_is_compared_with_transformers_in_ci():
    compared = {case.config["model_type"] for case in CASES.values() if "scores" in case.in_ci}
    assert not FAMILIES.keys() - compared, "Add a case to tests/families/."


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_setting_is_read_or_refused(model_type, monkeypatch):
    assert not forgotten_settings(model_type, monkeypatch), "Read these, or add them to `unimplemented` or `harmless`."


def test_a_forgotten_setting_would_be_found(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mixtral", dataclasses.replace(FAMILIES["mixtral"], unimplemented=()))
    assert forgotten_settings("mixtral", monkeypatch) == ["router_jitter_noise"]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_refusal_names_the_setting(model_type):
    base = config_of(cases_of(model_type)[0])
    for setting, value in {"is_causal": False, **dict.fromkeys(FAMILIES[model_type].unimplemented, 3)}.items():
        config = copy.copy(base)
        vars(config)[setting] = value  # transformers would refuse a value of the wrong type.
        with pytest.raises(ModelError, match=f"sets {setting}={value}, which is not implemented"):
            architecture_of(config)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"per_layer_config": {1: {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ("llama", {"per_layer_config": {1: {"skip": ["mlp"]}}}, "per_layer_config sets skip"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "layer_types has 'linear_attention'"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2]}},
            "4 numbers in long_factor",
        ),
    ],
)
def test_a_value_that_we_dont_implement_is_refused(case, changes, message):
    config = config_of(CASES[case], **changes)
    with pytest.raises(ModelError, match=message):
        architecture_of(config)


def test_a_family_that_the_installed_transformers_lacks_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "next_year", FAMILIES["llama"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "next_year"}))
    with pytest.raises(ModelError, match=r"doesn't know models of type 'next_year'.*--upgrade transformers"):
        _ = Decoder(pretrained=str(tmp_path)).architecture


def test_sampling_across_the_length_at_which_longrope_switches_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["phi3"].config))
    sampler = Decoder(pretrained=str(tmp_path)).sampler(max_new_tokens=5)
    sampler.check([[1] * 32, [1] * 38])
    for length in (33, 37):
        with pytest.raises(DataError, match=f"Prompt 2 has {length} tokens.* past the 36 .*longrope"):
            sampler.check([[1], [1] * length])
