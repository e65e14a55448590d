"""The sampler. Its parity with transformers is in `tests/parity/test_decoder.py`."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of
from tests.on_devices import on_devices
from tests.sampling_on_mesh import sample_on_a_mesh
from trainer.data.chat.tokenizer import Tokenizer
from trainer.errors import ConfigError, DataError, TrainingError
from trainer.models import Decoder, Sampler, generate
from trainer.sampling.settings import SamplingSettings, draw
from trainer.sampling.slots import Program

MODEL = Decoder(vocab_size=128, width=16, depth=2, heads=4, key_heads=2)
PROMPTS = [np.random.default_rng(n).integers(3, 128, n).tolist() for n in (9, 1, 60, 33, 2, 17, 40)]
SAMPLER = Sampler(
    model=MODEL, tokenizer=Tokenizer.load(None), temperature=0.5, max_new_tokens=40, end_ids=range(7), batch_size=4
)


@pytest.fixture(scope="module")
def params():
    return jax.tree.map(lambda weight: jax.numpy.asarray(weight * 3), load(MODEL))


@pytest.fixture(scope="module")
def completions(params):
    return SAMPLER(params, PROMPTS, n=3, seed=5)


def test_each_token_is_drawn_from_the_plain_logits_with_the_key_of_its_prompt_index_and_place(params, completions):
    """Seven groups of three pass through four slots, and both caches are longer than one block."""
    rows = [(PROMPTS[i // 3] + each.ids + [0] * 100)[:100] for i, each in enumerate(completions)]
    logits = logits_of(MODEL, params, rows)

    @jax.jit
    def draws(prompt, index, logits):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(5), prompt), index)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(40))
        return draw(SamplingSettings(temperature=0.5), keys, logits)

    for i, each in enumerate(completions):
        expected = draws(i // 3, i % 3, logits[i, len(PROMPTS[i // 3]) - 1 :][:40]).tolist()
        ends = [place + 1 for place, token in enumerate(expected) if token < 7]
        assert (each.ids, each.ended) == (expected[: min(ends, default=40)], bool(ends))
    assert {each.ended for each in completions} == {True, False}


def test_a_sample_does_not_depend_on_the_batch(params, completions):
    alone = dataclasses.replace(SAMPLER, batch_size=None)(params, PROMPTS[3:1:-1], n=2, seed=5, numbers=[3, 2])
    assert alone == completions[9:11] + completions[6:8]


def test_prompts_are_computed_once_slots_are_refilled_and_nothing_is_compiled_again(params, completions, monkeypatch):
    run, prompt_tokens, steps = Program.run, [], []

    def counting(program, method, *arguments):
        result = run(program, method, *arguments)
        if method is Program.prefill:
            prompt_tokens.append((arguments[2]["segment_ids"] > 0).sum())
        elif method is Program.decode:
            cache, slots = arguments[2:4]
            steps.append((result[1].count - slots.count).max())
            assert cache[""].keys.is_deleted()
        return result

    monkeypatch.setattr(Program, "run", counting)
    monkeypatch.setattr(Program, "_apply", None)  # Tracing the model again would fail.
    prompts = [prompt[::-1][:50] for prompt in PROMPTS[:6]]
    others = SAMPLER(jax.tree.map(np.negative, params), prompts, n=3, seed=6)
    assert sum(prompt_tokens) == sum(len(prompt) - 1 for prompt in prompts)
    lengths = [len(each.ids) for each in others]
    in_fixed_batches = sum(max(lengths[start : start + 4]) for start in range(0, len(lengths), 4))
    assert sum(lengths) / 4 <= sum(steps) < in_fixed_batches


def test_a_stop_string_ends_the_ids_with_its_last_token_and_the_text_before_it(params, completions):
    long = next(each for each in completions if len(each.text) == 40)
    stop = long.text[10:13]
    stopped = dataclasses.replace(SAMPLER, stop=[stop, "not there"])(params, PROMPTS, n=3, seed=5)
    for before, after in zip(completions, stopped, strict=True):
        end = before.text.find(stop)
        expected = before if end < 0 else type(before)(before.ids[: end + 3], before.text[:end], True)
        assert after == expected


def test_generate_gives_the_most_likely_tokens(params):
    prompt = PROMPTS[0]
    (answer,) = generate(MODEL, params, [prompt], 3)
    logits = logits_of(MODEL, params, [prompt + answer])[0]
    assert answer == logits[8:11].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [12, 50, 5, 30, 3]),
        ({"top_p": 0.7}, [0, 50, 0, 30, 0]),
        ({"top_k": 0}, [12, 50, 5, 30, 3]),
        ({"top_k": 3}, [12, 50, 0, 30, 0]),
        ({"min_p": 0.09}, [12, 50, 5, 30, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
    ],
)
def test_the_filters_shape_the_draws(settings, expected):
    logits = np.tile(2 * np.log(np.float32([0.12, 0.5, 0.05, 0.3, 0.03])), (20_000, 1))
    settings = SamplingSettings(temperature=2.0, **settings)
    draws = jax.jit(lambda logits: draw(settings, jax.random.split(jax.random.key(0), len(logits)), logits))(logits)
    np.testing.assert_allclose(
        np.bincount(draws, minlength=5) / len(draws), np.divide(expected, sum(expected)), atol=0.01
    )


@pytest.mark.parametrize(
    "field", [{"top_k": -1}, {"top_p": 0}, {"min_p": 2}, {"temperature": -1}, {"stop": [""]}, {"batch_size": 0}]
)
def test_a_wrong_setting_is_named(field):
    with pytest.raises(ConfigError, match=next(iter(field))):
        dataclasses.replace(SAMPLER, **field)


def test_wrong_inputs_and_broken_weights_are_reported(params):
    with pytest.raises(DataError, match="Prompt 2"):
        SAMPLER(params, [[1], []])
    with pytest.raises(ConfigError, match="numbers"):
        SAMPLER(params, [[1], [2]], numbers=[0])
    with pytest.raises(TrainingError, match="not finite"):
        SAMPLER(jax.tree.map(lambda weight: weight * np.nan, params), PROMPTS, n=3)


@pytest.mark.end_to_end
def test_on_a_mesh_the_samples_are_the_same_and_neither_weights_nor_cache_move():
    found = on_devices(4, sample_on_a_mesh)
    assert found["on_mesh"] == found["alone"] and found["alone"][::2] != found["alone"][1::2]
    assert found["cache_shares"] == [0.25, 0.25]
    assert 0 < found["largest_collective"] < found["smallest_weight"]
