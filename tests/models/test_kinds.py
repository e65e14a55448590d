"""Layers of several kinds. A Llama whose layers are given kinds that change nothing must stay the same Llama."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.decoding import load, pack, random_pairs
from tests.tiny import name_base, tiny_llama
from tests.toy import assert_close
from trainer.core import trees
from trainer.models import Decoder
from trainer.models.decoder.architecture import Kind
from trainer.models.layers import scan

ORDER = "aabaabb"


class InKinds(Decoder, kw_only=True):
    @property
    def architecture(self):
        return dataclasses.replace(super().architecture, kinds=tuple(map(Kind.of, ORDER)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=len(ORDER))


def by_tensor(model, params):
    names = model.weight_names()
    flat = trees.flatten(jax.device_get(params))
    return {name: x[index] for path, x in flat.items() for index, name in names.tensors(path, x.shape).items()}


@pytest.mark.parametrize(
    ("order", "sites"),
    [("a" * 80, 1), ("aaab" * 16, 2), ("aaaab" * 3 + "ccccd" * 4, 4), ("aabaabaababababa", 5), ("abac" * 3, 4)],
)
def test_few_layers_are_written_out_and_all_run_in_order(order, sites):
    program = scan.program_for(order)
    assert len(jax.tree.leaves(program)) == sites
    numbers = jax.tree.map(lambda site: site.numbers, program)
    _, outputs = scan.run_program(program, lambda kind, done, number: (done + 1, (number, done)), 0, numbers, unroll=2)
    for kind, (own, among_all) in scan.by_kind(program, outputs).items():
        assert own.tolist() == list(range(order.count(kind)))
        assert among_all.tolist() == [n for n, each in enumerate(order) if each == kind]


@pytest.mark.slow
def test_kinds_change_neither_gradients_nor_samples(source):
    batch, results = pack([random_pairs([(5, 4, 3), (3, 2, 4)], 256)], 24), []
    for model in (Decoder(pretrained=source), InKinds(pretrained=source)):
        params = load(model)
        gradients = jax.jit(jax.grad(lambda p, m=model: m.apply({"params": p}, batch).scores.log_prob.sum()))(params)
        samples = model.sampler(max_new_tokens=6, temperature=1.0, end_ids=[])(params, [[5, 6, 7], [8, 9]], n=2)
        results.append((by_tensor(model, gradients), samples))
    assert params["model"]["layers"]["b"]["mlp"]["up_proj"]["weight"].shape == (3, 64, 32)
    assert_close(results[1][0], results[0][0], atol=1e-4)
    assert results[1][1] == results[0][1]


def test_an_export_and_its_adapter_have_the_layers_own_numbers(source, tmp_path):
    model = InKinds(pretrained=source, lora_rank=2, lora_targets="up_proj")
    params = jax.device_get(load(model))
    params["model"]["layers"]["b"]["mlp"]["up_proj"]["lora_B"] = np.arange(3.0)[:, None, None] * np.ones((64, 2), "f")
    model.export(jax.device_put(params), tmp_path)
    before, after = (safetensors.numpy.load_file(f"{folder}/model.safetensors") for folder in (source, tmp_path))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {f"model.layers.{n}.mlp.up_proj.weight" for n in (5, 6)}
    plain = Decoder(pretrained=name_base(tmp_path / "adapter", source))
    assert load(plain)["model"]["layers"]["mlp"]["up_proj"]["lora_B"][:, 0, 0].tolist() == [0, 0, 0, 0, 0, 1, 2]
