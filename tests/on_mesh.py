"""Compares a decoder's gradients on a mesh with those on one device, in a process that has several."""

import dataclasses
import tempfile

import jax
import numpy as np
import optax

import trainer
from tests.decoding import pack, random_pairs
from tests.tiny import tiny_llama
from trainer.core import trees
from trainer.core.microbatches import Stack
from trainer.planning import program
from trainer.system import devices

WIDTH, VOCAB = 24, 256


def update(rows):
    """Two microbatches, whose last row is empty. Completions begin on other devices than their prompts end."""
    random = np.random.default_rng(0)
    lengths = [[[(5, 4, 3), random.integers(1, 5, 3)] for _ in range(rows - 1)] + [[]] for _ in range(2)]
    microbatches = [pack([random_pairs(row, VOCAB, n) for n, row in enumerate(each)], WIDTH) for each in lengths]
    for microbatch in microbatches:
        microbatch["reference_log_probs"] = random.normal(-20, 1, (rows, 2, 2)).astype(np.float32)
    return trainer.Microbatches((Stack.of(microbatches, microbatches[0], 3),), microbatches[0])


def gradients(model, layout, precision, batch):
    sharding = trainer.ShardingStrategy(**layout, model=model, min_size_to_shard=64)
    inside = {"mixed": trainer.summaries.Histogram(values="interms.model.layers.self_attn.o_proj.__call__")}
    aux = trainer.Auxiliaries(losses={"dpo": trainer.losses.DPO()}, summaries=inside, model=model)
    step = trainer.TrainStep(model=model, optimizer=optax.sgd(1), sharding=sharding, aux=aux, precision=precision)
    state = step.init(batch, skip_transforms=True)
    random = np.random.default_rng(0)  # Adapters, norms and biases are then no constants.
    noisy = jax.tree.map(lambda x: np.asarray(x) + random.normal(0, 0.1, x.shape).astype(x.dtype), state.params)
    inputs = state.replace(params=jax.device_put(noisy, sharding.of_state(noisy))), sharding.put_batch(batch)
    compiled = jax.jit(lambda *inputs: step.compute_gradients(*inputs).grads).lower(*inputs).compile()
    return trees.flatten(jax.device_get(compiled(*inputs))), compiled.as_text()


def compare(changes, fields, layout, precision):
    """Returns the largest relative error, and the compiled program's collectives and text.

    `changes` are to the model's config.json, `fields` are the model's, and `layout` has those of the sharding.
    """
    with tempfile.TemporaryDirectory() as folder:
        model, batch = trainer.models.Decoder(pretrained=tiny_llama(folder, **changes), **fields), update(rows=4)
        with devices.planning_for(dataclasses.replace(devices.current(), devices=(jax.devices()[0],))):
            alone = gradients(model.clone(attention=None), {}, precision, batch)[0]
        ours, text = gradients(model, layout, precision, batch)
    errors = [np.linalg.norm(ours[path] - one) / np.linalg.norm(one) for path, one in alone.items()]
    collectives = [
        {**dataclasses.asdict(collective), "loops": len(loops)}
        for operation, loops in program.walk(program.read(text))
        for collective in operation.collectives
    ]
    return {"error": float(np.max(errors)), "collectives": collectives, "text": text}
