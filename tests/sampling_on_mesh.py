"""Samples with LoRA on one device and on a mesh of four, and returns what a test should compare."""

import tempfile
from unittest import mock

import jax
import numpy as np

import trainer
from tests.decoding import load
from tests.tiny import tiny_llama
from trainer.planning import program
from trainer.sampling.slots import Program

WIDTH = 256


def sample_on_a_mesh():
    found, run, calls = {}, Program.run, []

    def recording(self, method, *inputs):
        if method is Program.decode and not calls:
            calls.append(self.jitted(method).lower(self, *inputs))
            caches = [inputs[1][""].keys, inputs[2][""].keys]
            found["cache_shares"] = [cache.addressable_shards[0].data.size / cache.size for cache in caches]
        return run(self, method, *inputs)

    with tempfile.TemporaryDirectory() as folder:
        model = trainer.models.Decoder(
            pretrained=tiny_llama(folder, hidden_size=WIDTH, intermediate_size=WIDTH), lora_rank=2
        )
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
