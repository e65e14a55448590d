"""Sampling from T5, against its own scores without a cache. `tests/parity/test_seq2seq.py` has transformers'."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.decoding import load
from tests.on_devices import on_devices
from tests.sampling_on_mesh import sample_on_a_mesh
from tests.tiny_t5 import tiny_t5
from trainer.data.example import Example
from trainer.data.layouts.rows import EncoderDecoderRows
from trainer.data.tasks.seq2seq import seq2seq_columns
from trainer.errors import ConfigError, DataError
from trainer.models import T5
from trainer.sampling.scheduler import Job
from trainer.sampling.slots import Program

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(0, 256, length).tolist() for length in (5, 64, 1, 33, 12, 40, 2)]
GROUP, NEW_TOKENS = 3, 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return T5(pretrained=tiny_t5(tmp_path_factory.mktemp("t5")), lora_rank=2)


@pytest.fixture(scope="module")
def params(model):
    """The adapters are not zero."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.asarray(x) + random.normal(0, 0.03, x.shape).astype(x.dtype), load(model))


@pytest.fixture(scope="module")
def sampler(model):
    return model.sampler(temperature=1.0, max_new_tokens=NEW_TOKENS, end_ids=range(12), batch_size=4)


def scored(model, params, completions):
    """The log-probabilities that training gives the completions, each in a row of its own."""
    rows = [[Example(tokens=seq2seq_columns(PROMPTS[n // GROUP], each.ids))] for n, each in enumerate(completions)]
    batch = EncoderDecoderRows().pack(rows, 64, 1, rows[0][0])
    return jax.jit(model.apply)({"params": params}, batch).scores.log_prob[batch["segment_ids"] > 0]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), pytest.param("bfloat16", 0.1, marks=pytest.mark.slow)]
)
def test_the_cache_gives_the_scores_of_training(model, params, sampler, precision, tolerance):
    completions = dataclasses.replace(sampler, precision=precision)(params, PROMPTS, n=GROUP)
    sampled = [log_prob for each in completions for log_prob in each.log_probs]
    np.testing.assert_allclose(sampled, scored(model, params, completions), atol=tolerance)
    assert {each.ended for each in completions} == {True, False}


def test_each_prompt_is_encoded_once_and_other_lengths_compile_nothing(params, sampler, monkeypatch):
    first, run, encoded = sampler(params, PROMPTS, n=GROUP), Program.run, []

    def counting(program, method, *arguments):
        if method is Program.prefill:
            encoded.append((arguments[2]["segment_ids"] > 0).sum())
        return run(program, method, *arguments)

    monkeypatch.setattr(Program, "run", counting)
    monkeypatch.setattr(Program, "_apply", None)  # Tracing the model again would fail.
    prompts = [PROMPTS[0], *(prompt[::-1][:37] for prompt in PROMPTS[1:6])]
    again = sampler(params, prompts, n=GROUP)
    assert sum(encoded) == sum(map(len, prompts))
    assert again[:GROUP] == first[:GROUP] and again[GROUP] != first[GROUP]


def test_bad_prompts_and_conversations_are_refused(params, sampler):
    for prompt in ([], [288]):
        with pytest.raises(DataError, match="Prompt 2 must have at least one token, and ids from 0 to 287"):
            sampler(params, [[5], prompt])

    class Partner:
        max_turn_tokens = 2

        def hear(self, job, turn):
            return True

        def replies(self, jobs):
            return [[20, 21]]

    with pytest.raises(ConfigError, match="can't read a reply"):
        sampler.run_jobs(params, PROMPTS[:1], Job.groups([0], 1), seed=0, partner=Partner())


@pytest.mark.end_to_end
def test_on_a_mesh_the_samples_are_the_same_and_neither_weights_nor_cache_move():
    found = on_devices(4, sample_on_a_mesh, "t5")
    assert found["on_mesh"] == found["alone"] and found["alone"][::2] != found["alone"][1::2]
    assert found["cache_shares"] == [0.25, 0.25]
    assert 0 < found["largest_collective"] < found["smallest_weight"]
