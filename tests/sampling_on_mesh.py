"""Samples with LoRA on one device and on a mesh of four, and returns what a test should compare."""

import tempfile
from unittest import mock

import jax
import numpy as np

import trainer
from tests.decoding import load
from tests.tiny import tiny_llama
from tests.tiny_t5 import tiny_t5
from trainer.planning import program
from trainer.sampling.slots import Program

WIDTH = 256


def sample_on_a_mesh(family="llama"):
    found, run, calls = {}, Program.run, []

    def recording(self, method, *inputs):
        if method is Program.decode and not calls:
            calls.append(self.jitted(method).lower(self, *inputs))
            caches = [kind.keys for cache in inputs[1:3] for kind in cache.values()]
            found["cache_shares"] = [cache.addressable_shards[0].data.size / cache.size for cache in caches]
        return run(self, method, *inputs)

    with tempfile.TemporaryDirectory() as folder:
        if family == "t5":
            model = trainer.models.T5(pretrained=tiny_t5(folder, width=WIDTH, inner=WIDTH), lora_rank=2)
        else:
            source = tiny_llama(folder, hidden_size=WIDTH, intermediate_size=WIDTH)
            model = trainer.models.Decoder(pretrained=source, lora_rank=2)
        random = np.random.default_rng(0)
        params = jax.tree.map(lambda x: np.asarray(x) + random.normal(0, 0.01, x.shape).astype(x.dtype), load(model))
        prompts = [random.integers(0, 256, length).tolist() for length in (5, 40, 1, 12, 20)]
        sampler = model.sampler(temperature=2.0, top_k=50, max_new_tokens=6, end_ids=range(60), batch_size=4)
        found["alone"] = [each.ids for each in sampler(params, prompts, n=2)]
        params = jax.device_put(params, trainer.ShardingStrategy(fsdp=2, tp=2, model=model).of_state(params))
        with mock.patch.object(Program, "run", recording):
            found["on_mesh"] = [each.ids for each in sampler(params, prompts, n=2)]
    operations = program.walk(program.read(calls[0].compile().as_text()))
    found["largest_collective"] = max(each.whole_bytes for operation, _ in operations for each in operation.collectives)
    found["smallest_weight"] = 4 * WIDTH * WIDTH // 2 // 2  # One layer's keys, after the split along `tp`.
    return found
