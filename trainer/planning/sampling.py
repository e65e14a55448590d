"""Compiles the sampler of a feed that has one, and counts its memory."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from trainer.core.trees import Tree
from trainer.sampling.images import blank_columns, buffer_length
from trainer.sampling.prefill import PromptBatch
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.slots import Program, Slots, row_shards
from trainer.system import devices
from trainer.train.plan import Plan


@dataclasses.dataclass(frozen=True)
class CompiledSampler:
    """The sampler at its largest.

    Attributes:
        bytes: What it needs on each device beside the train state.
        slots: The most completions in progress at once.
        token_loop: The text of the program that samples. It is empty if the compiler gave up for lack of memory.
    """

    bytes: float
    slots: int
    token_loop: str


def compile_sampler(plan: Plan) -> CompiledSampler | None:
    if (workload := plan.workload) is None:
        return None
    weights, prompt = plan.state_shapes.all_params, TokenPrompt([0] * workload.prompt_tokens)
    program = workload.sampler.program(weights, [prompt] * (1 + workload.jobs[-1].prompt), workload.jobs)
    mesh, params = program.mesh, program.narrowed(weights)
    assert mesh is not None

    def placed(array: Tree, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    prompts, cache = jax.tree.map(lambda x: placed(x, program.cache_spec(x)), jax.eval_shape(program.empty_caches))
    batch, most = PromptBatch(program), program.settings.max_new_tokens
    batch.add(prompt, 0)
    slots, key = Slots.empty(program.slots, most), placed(jax.eval_shape(jax.random.key, 0), PartitionSpec())
    columns, copied, _ = batch.arrays(widest=True)
    calls: list[tuple[Any, ...]] = [(Program.decode, params, prompts, cache, slots, key, 1, 0, most)]
    if workload.largest_image_part:
        buffer = _buffer_shapes(program, workload.largest_image_part, plan.batch_shapes.sample["pixels"])
        encoded = jax.eval_shape(program.encode, params, buffer)
        columns |= blank_columns(columns["input_ids"].shape, encoded.shape[-1], encoded.dtype)
        calls.append((Program.encode, params, buffer))
    calls.append((Program.prefill, params, prompts, columns, copied))
    if workload.has_replies:
        known, is_real = np.zeros(program.slots, np.int32), np.ones((program.slots, program.reply_width), bool)
        calls.append((Program.extend, params, prompts, cache, slots, known, is_real, {}, most))
    try:
        compiled = [program.jitted(method).lower(program, *arguments).compile() for method, *arguments in calls]
    except jax.errors.JaxRuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        return CompiledSampler(math.inf, program.slots, "")
    copies = [new for new, old in zip(jax.tree.leaves(params), jax.tree.leaves(weights), strict=True) if new is not old]
    held = sum(map(_bytes_on_a_device, jax.tree.leaves((copies, prompts, cache))))
    temporary = max(each.memory_analysis().temp_size_in_bytes for each in compiled)
    return CompiledSampler(held + temporary, program.slots, compiled[0].as_text())


def _buffer_shapes(program: Program, largest_part: int, pixels: jax.ShapeDtypeStruct) -> Tree:
    rows, length = row_shards(program.mesh), buffer_length(program, 1, largest_part)
    return {
        "pixels": jax.ShapeDtypeStruct((rows, length, *pixels.shape[2:]), pixels.dtype),
        "image_grid": jax.ShapeDtypeStruct((rows, length, 4), np.int32),
        "image_buffers": jax.ShapeDtypeStruct((rows, 1, length), np.int32),
    }


def _bytes_on_a_device(array: jax.ShapeDtypeStruct) -> int:
    return int(np.prod(array.sharding.shard_shape(array.shape))) * array.dtype.itemsize
