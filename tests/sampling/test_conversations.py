"""Turns that go on from a kept cache, and prompts that start alike, against one plain pass over each sequence."""

import dataclasses
import json
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

import trainer
from tests.decoding import load, logits_of, shapes_of
from tests.families import CASES
from tests.families.base import VOCAB
from tests.families.qwen import QWEN3_5
from tests.on_devices import on_devices
from trainer.core import trees
from trainer.models import Decoder
from trainer.planning import program
from trainer.sampling.prefill import PromptBatch
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.scheduler import Job
from trainer.sampling.slots import Program
from trainer.system import devices

NEW_TOKENS, TEMPERATURE = 70, 0.8
RANDOM = np.random.default_rng(0)
SYSTEM, EXAMPLES = (RANDOM.integers(4, VOCAB, length).tolist() for length in (30, 12))
STARTS = [SYSTEM + EXAMPLES, SYSTEM, [], SYSTEM + EXAMPLES, SYSTEM + EXAMPLES, [], SYSTEM]
PROMPTS = [
    start + RANDOM.integers(4, VOCAB, n).tolist() for start, n in zip(STARTS, (5, 9, 1, 0, 0, 7, 0), strict=True)
]


class Talker:
    """Answers with tokens that follow from the turn, some of them too many for one pass."""

    max_turn_tokens = 9

    def __init__(self):
        self.ids, self.log_probs = {}, {}

    def hear(self, job, turn):
        self.ids.setdefault(job, []).extend(turn.ids)
        self.log_probs.setdefault(job, []).extend(turn.log_probs)
        return len(self.ids[job]) < 50

    def replies(self, jobs):
        replies = []
        for job in jobs:
            random = np.random.default_rng(self.ids[job])
            replies.append(random.integers(0, VOCAB, random.choice([0, 1, 3, 8, 20])).tolist())
            self.ids[job] += replies[-1]
            self.log_probs[job] += [np.nan] * len(replies[-1])
        return replies


def converse(model, params, **settings):
    talker = Talker()
    sampler = model.sampler(temperature=TEMPERATURE, max_new_tokens=NEW_TOKENS, end_ids=range(8), **settings)
    sampler.run_jobs(params, PROMPTS, Job.groups(range(len(PROMPTS)), 2), seed=3, partner=talker)
    return talker


def check_against_plain_passes(model, params, talker):
    rows = [(PROMPTS[job // 2] + ids + [0] * 120)[:120] for job, ids in sorted(talker.ids.items())]
    plain = np.asarray(jax.nn.log_softmax(logits_of(model, params, rows) / TEMPERATURE))
    assert len(rows) == 2 * len(PROMPTS)
    for job, ids in talker.ids.items():
        expected = plain[job, len(PROMPTS[job // 2]) - 1 + np.arange(len(ids)), ids]
        is_sampled = ~np.isnan(talker.log_probs[job])
        np.testing.assert_allclose(np.array(talker.log_probs[job])[is_sampled], expected[is_sampled], atol=2e-4)
    assert max(np.isnan(values).sum() for values in talker.log_probs.values()) > 20


def model_of(config, folder):
    """Its memories decay slowly, so that a wrong one would show."""
    with open(f"{folder}/config.json", "w") as file:
        json.dump(config, file)
    model, random = Decoder(pretrained=str(folder)), np.random.default_rng(0)
    flat = trees.flatten(shapes_of(model))
    draws = {path: random.normal(-4 * ("A_log" in path), 0.2, leaf.shape) for path, leaf in flat.items()}
    for path in filter(lambda path: "embed_tokens" in path, draws):  # Gemma 4 amplifies the rounding of small ones.
        draws[path] *= 2.5
    return model, trees.unflatten({path: draw.astype(np.float32) + ("norm" in path) for path, draw in draws.items()})


@pytest.fixture(scope="module")
def llama():
    model = Decoder(vocab_size=VOCAB, width=16, depth=2, heads=4, key_heads=2)
    params = jax.tree.map(lambda weight: weight * 3, load(model))
    return model, params, converse(model, params, batch_size=10)


def test_each_sampled_token_has_the_log_probability_of_a_plain_pass(llama):
    check_against_plain_passes(*llama)


@pytest.mark.parametrize(
    "config",
    [QWEN3_5, *(pytest.param(case.config, marks=pytest.mark.slow) for case in CASES.values())],
    ids=["delta rule", *CASES],
)
def test_so_it_has_in_every_family(config, tmp_path):
    model, params = model_of(config, tmp_path)
    if model.length_switches() or (model.architecture.max_positions or 120) < 120:
        pytest.skip("The conversations are longer than this config can be sampled.")
    check_against_plain_passes(model, params, converse(model, params, batch_size=10))


def test_no_token_is_computed_twice(llama):
    (model, params, talker), run, computed = llama, Program.run, {"prefill": 0, "extend": 0, "decode": 0}

    def counting(program, method, *arguments):
        result = run(program, method, *arguments)
        if method is Program.prefill:
            computed["prefill"] += (arguments[2]["segment_ids"] > 0).sum()
        elif method is Program.extend:
            computed["extend"] += (arguments[3].count - arguments[4]).clip(0, program.reply_width).sum()
        elif method is Program.decode:
            computed["decode"] += (result[1].count - arguments[3].count).sum()
        return result

    with mock.patch.object(Program, "run", counting):
        assert converse(model, params, batch_size=14).ids == talker.ids
    assert computed["extend"] + computed["decode"] == sum(map(len, talker.ids.values()))
    distinct = {tuple(prompt[:end]) for prompt in PROMPTS for end in range(1, len(prompt))}
    assert len(distinct) <= computed["prefill"] <= len(distinct) + len(PROMPTS)


def test_where_loops_wait_for_the_host_no_layer_has_one_and_the_samples_are_the_same(llama):
    (model, params, talker), run, loops = llama, Program.run, {}

    def recording(self, method, *arguments):
        if method is Program.decode and arguments[-1] not in loops:
            text = self.jitted(method).lower(self, *arguments).compile().as_text()
            loops[arguments[-1]] = program.run_time_loops_in_layers(program.read(text))
        return run(self, method, *arguments)

    with (
        devices.planning_for(dataclasses.replace(devices.current(), loops_wait_for_host=True)),
        mock.patch.object(Program, "run", recording),
    ):
        assert converse(model, params, batch_size=12).ids == talker.ids
    assert loops.keys() >= {32, 64} and set(loops.values()) == {0}
    loops.clear()
    with mock.patch.object(Program, "run", recording):
        converse(model, params, batch_size=10)
    assert loops == {NEW_TOKENS: 2}


def test_prompts_on_either_side_of_a_length_switch_share_nothing(llama):
    model, params, _ = llama
    shapes = model.sampler().program(jax.device_put(params), PROMPTS, Job.groups(range(7), 4))
    for switches, computed in (((), 34 + 8), ((31,), 34 + 8), ((36,), 34 + 38)):
        with mock.patch.object(Decoder, "length_switches", return_value=switches):
            batch = PromptBatch(shapes)
        assert batch.add(TokenPrompt([*SYSTEM, *[1] * 5]), 0) and batch.add(TokenPrompt([*SYSTEM, *[2] * 9]), 1)
        assert np.count_nonzero(batch.arrays()[0]["segment_ids"]) == computed


def test_the_slots_follow_the_device_and_its_memory(llama):
    model, params, _ = llama
    sampler, jobs = model.sampler(max_new_tokens=1024), Job.groups(range(64), 8)
    bytes_in_a_slot = 2 * 2 * 2 * 1024 * 4 * 4  # Keys and values, layers, heads, places, head size, float32.

    def slots(**changes):
        with devices.planning_for(dataclasses.replace(devices.current(), **changes)):
            return sampler.program(jax.device_put(params), [[1]] * 64, jobs).slots

    assert (slots(), slots(most_slots=256), slots(most_slots=256, memory_bytes=400 * bytes_in_a_slot)) == (32, 256, 64)


def experts_alone_and_on_a_mesh():
    with tempfile.TemporaryDirectory() as folder:
        model, params = model_of(CASES["gpt_oss"].config, folder)
        sharding = trainer.ShardingStrategy(fsdp=2, tp=2, model=model, min_size_to_shard=64)
        placed = jax.device_put(params, sharding.of_state(params))
        check_against_plain_passes(model, params, converse(model, placed, batch_size=8))


@pytest.mark.integration
def test_experts_on_a_mesh():
    on_devices(4, experts_alone_and_on_a_mesh)
