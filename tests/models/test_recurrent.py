"""Layers that convolve or recur, in the sampler and in padded rows. `tests/parity/` compares them with transformers."""

import concurrent.futures
import json
import multiprocessing

import jax
import numpy as np
import pytest

import trainer
from tests.decoding import logits_of, pack, shapes_of
from tests.families.base import VOCAB
from tests.families.llama import LFM2
from tests.families.qwen import NEXT, QWEN3_5
from tests.scoring import use_devices
from trainer.core import trees
from trainer.errors import ModelError
from trainer.models import Decoder
from trainer.sampling.settings import SamplingSettings, draw

# The prompts of one token come late, when their rows of the cache have been used. The longest spans two chunks.
PROMPTS = [np.random.default_rng(n).integers(3, VOCAB, n).tolist() for n in (9, 70, 3, 33, 2, 17)] + [[7], [8], [9, 4]]
BOTH = pytest.mark.parametrize("config", [QWEN3_5, pytest.param(LFM2, marks=pytest.mark.slow)], ids=["delta", "conv"])


def model_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return Decoder(pretrained=str(folder))


def random_params(model):
    """The memories decay slowly, so that one which is left over would show."""
    random, flat = np.random.default_rng(0), trees.flatten(shapes_of(model))
    draws = {path: random.normal(-4 * ("A_log" in path), 0.4, leaf.shape) for path, leaf in flat.items()}
    return trees.unflatten({path: draw.astype(np.float32) + ("norm" in path) for path, draw in draws.items()})


@BOTH
def test_each_completion_starts_from_the_state_of_its_prompt_alone(config, tmp_path):
    """Nine groups of two pass through three slots, and end at different times."""
    model = model_of(config, tmp_path)
    params = random_params(model)
    sampler = model.sampler(temperature=1.0, max_new_tokens=12, end_ids=range(4), batch_size=3)
    completions = sampler(params, PROMPTS, n=2, seed=5)
    logits = logits_of(model, params, [(PROMPTS[i // 2] + c.ids + [0] * 82)[:82] for i, c in enumerate(completions)])

    @jax.jit
    def draws(prompt, index, logits):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(5), prompt), index)
        return draw(
            SamplingSettings(temperature=1.0), jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(12)), logits
        )

    for i, each in enumerate(completions):
        expected = draws(i // 2, i % 2, logits[i, len(PROMPTS[i // 2]) - 1 :][:12]).tolist()
        assert each.ids == expected[: len(each.ids)], i
    assert {each.ended for each in completions} == {True, False}


def samples_alone_and_on_a_mesh(folder):
    model = model_of(QWEN3_5, folder)
    params = random_params(model)
    placed = jax.device_put(
        params, trainer.ShardingStrategy(fsdp=2, tp=2, model=model, min_size_to_shard=64).of_state(params)
    )
    sampler = model.sampler(temperature=1.0, max_new_tokens=12, end_ids=range(4), batch_size=4)
    return [sampler(each, PROMPTS, n=2) for each in (params, placed)]


@pytest.mark.slow
def test_on_a_mesh_the_samples_are_the_same(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, initializer=use_devices, initargs=(4,)) as process:
        alone, on_mesh = process.submit(samples_alone_and_on_a_mesh, tmp_path).result()
    assert on_mesh == alone


@pytest.mark.slow
@BOTH
def test_padding_is_skipped_wherever_it_is(config, tmp_path):
    model, ids = model_of(config, tmp_path), np.array([PROMPTS[0]] * 3)
    mask = np.array([[1] * 6 + [0] * 3, [0] * 3 + [1] * 6, [1, 1, 0, 1, 0, 0, 1, 1, 1]], bool)
    ids[mask] = PROMPTS[3][:6] * 3
    logits = jax.jit(lambda params: model.apply({"params": params}, ids, mask, method="logits"))(random_params(model))
    right, *others = np.asarray(logits)[mask].reshape(3, 6, -1)
    np.testing.assert_allclose(others, [right, right], atol=1e-4)


def test_the_flops_are_those_of_the_matrices_the_memories_and_one_layer_of_attention(tmp_path):
    model = model_of(QWEN3_5, tmp_path)
    weights = trees.flatten(shapes_of(model)["model"]["layers"])
    per_token = sum(leaf.size for leaf in weights.values() if leaf.ndim > 2) + 2 * 3 * (4 * 8 * 12)
    attention = 2 * 4 * 16 * (1 + 2 + 3)
    assert model.training_flops(pack([[([5, 6, 7],)]], 8)) == 6 * (3 * per_token + attention)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN3_5 | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "'sliding_attention'"),
        (LFM2 | {"layer_types": ["conv", "linear_attention", "conv", "conv"]}, "layer_types has 'linear_attention'"),
        (QWEN3_5 | {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads=3"),
        (NEXT | {"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
        (NEXT | {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_layers_that_are_not_implemented_are_refused(config, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        shapes_of(model_of(config, tmp_path))
