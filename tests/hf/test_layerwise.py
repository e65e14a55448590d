"""Loading and export hold one tensor of a stack at a time, and give the same bytes on any mesh."""

import logging
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.decoding import load, shapes_of
from tests.on_devices import on_devices
from tests.tiny import tiny_llama
from tests.toy import ROOT, assert_same
from trainer import ShardingStrategy
from trainer.core import trees
from trainer.hf import layerwise
from trainer.models import Decoder
from trainer.train.sharding import placed_shapes


def test_the_host_holds_a_few_layers_and_each_program_is_compiled_once(tmp_path, monkeypatch, caplog):
    depth, layer_bytes = 32, 32 * 2048 * 4
    monkeypatch.setattr("trainer.export.weights.SHARD_BYTES", layer_bytes)
    source = tiny_llama(tmp_path / "base", num_hidden_layers=depth, intermediate_size=2048)
    model = Decoder(pretrained=source, lora_rank=2, lora_targets="up_proj")
    shapes = jax.eval_shape(model.extend_params, shapes_of(model), jax.random.key(0))
    adapter = {"A": np.ones((depth, 2, 32), "f"), "B": jax.numpy.ones((depth, 2048, 2)), "scale": np.ones(depth, "f")}
    trained = trees.unflatten({f"model.layers.mlp.up_proj.lora_{name}": leaf for name, leaf in adapter.items()})
    tracemalloc.start()
    try:
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            params = trees.merge(model.initial_weights().transform({"params": shapes})["params"], trained)
            model.export(params, tmp_path / "export", dtype="bfloat16")
            model.check_export(params, tmp_path / "export")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < depth * layer_bytes / 2
    assert 0 < sum(message.startswith("Compiling") for message in caplog.messages) < depth


@pytest.fixture(scope="module")
def on_eight_devices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    on_devices(8, export_on_meshes, folder)
    return folder, on_devices(8, measure_programs)


def test_every_mesh_gives_the_same_bytes(on_eight_devices):
    folder, _ = on_eight_devices
    for file in ("model.safetensors", "adapter/adapter_model.safetensors"):
        exports = [path.read_bytes() for path in folder.glob(f"export-*/{file}")]
        assert len(exports) == 3 and len(set(exports)) == 1


def test_a_device_needs_room_for_a_few_tensors_however_the_stack_is_split(on_eight_devices):
    _, found = on_eight_devices
    # Of 128 tensors: the result, and a buffer for each of the two collectives.
    assert 1 <= min(found["gathering"]) <= max(found["gathering"]) <= 3 and max(found["writing"]) < 1.1


def test_the_70b_export_needs_room_for_its_embedding_table(on_eight_devices):
    assert 1 <= on_eight_devices[1]["70b"] / (128256 * 8192 * 4) < 2.1


def export_on_meshes(folder):
    model = Decoder(pretrained=tiny_llama(f"{folder}/base"), lora_rank=2, lora_targets="v_proj")
    random = np.random.default_rng(0)
    params = jax.tree.map(np.asarray, load(model))
    trained = jax.tree.map(lambda leaf: leaf + random.normal(0, 1e-3, leaf.shape).astype(np.float32), params)
    trained["model"]["layers"]["input_layernorm"]["weight"][:, 0] = -0.0
    model.export(trained, f"{folder}/export-host", dtype="bfloat16")
    by_layer = [("*.weight", PartitionSpec("fsdp", "tp", None)), ("*layernorm.weight", PartitionSpec("fsdp", None))]
    for name, rules in [("inner", ()), ("stacked", by_layer)]:
        sharding = ShardingStrategy(fsdp=2, tp=2, rules=rules, model=model, min_size_to_shard=1)
        placed = jax.device_put(params, sharding.of_state(params))
        loaded = model.initial_weights().transform({"params": placed})["params"]
        assert_same(loaded, params)
        assert jax.tree.map(lambda leaf: leaf.sharding, loaded) == sharding.of_state(params)
        model.export(jax.device_put(trained, sharding.of_state(params)), f"{folder}/export-{name}", dtype="bfloat16")


def measure_programs():
    """Each program's extra memory on a device, in tensors."""
    mesh, found = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b")), {"gathering": [], "writing": []}
    tensor = jax.ShapeDtypeStruct((64, 64), "float32")
    for spec in [(), (None, None, "b", "a"), (None, "a", "b"), ("a", "b")]:
        stack = jax.ShapeDtypeStruct((16, 8, 64, 64), "float32", sharding=NamedSharding(mesh, PartitionSpec(*spec)))
        need = layerwise.gatherer(stack.sharding).lower(stack, (0, 0)).compile().memory_analysis()
        found["gathering"].append((need.temp_size_in_bytes + need.output_size_in_bytes) / (4 * tensor.size))
        need = layerwise.writer(stack.sharding).lower(stack, tensor, (0, 0)).compile().memory_analysis()
        extra = need.temp_size_in_bytes + need.output_size_in_bytes - need.alias_size_in_bytes
        found["writing"].append(extra / (4 * tensor.size))
    model = Decoder(pretrained=str(ROOT / "experiments/plans/70b"))
    return found | {"70b": model.export_bytes(placed_shapes(shapes_of(model), ShardingStrategy(fsdp=8, model=model)))}
