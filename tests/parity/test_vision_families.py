"""Each vision-language family against transformers and peft, on rows with several images of unlike shapes."""

import dataclasses
import functools
import io
import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import trainer
from tests.decoding import load, logits_of
from tests.parity.decoders import EAGER, IDS, perturb, reload, their_logits, with_trained_adapters
from tests.tiny import name_base
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vision import CONFIGS, write_settings
from tests.tiny_vlm import file_of, mixed_rows, noise, tiny_vlm
from tests.toy import make_trainer
from trainer.core import trees
from trainer.core.microbatches import each_microbatch
from trainer.data import Record, Tally, VisionPreference
from trainer.hf.checkpoint import list_tensors
from trainer.models import Decoder, VisionLanguageModel, VisionRewardModel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

AUTO = "AutoModelForImageTextToText"
ROWS = [*mixed_rows(), mixed_rows()[2] | {"images": [file_of(noise(5, (13, 9))), file_of(noise(6, (90, 37)))]}]


def made_by_transformers(name, folder):
    config = transformers.AutoConfig.for_model(**write_settings(name, folder))
    torch.manual_seed(0)
    model = perturb(getattr(transformers, AUTO).from_config(config, **EAGER))
    for path, value in model.state_dict().items():
        if path.endswith(("put_min", "put_max")):  # As transformers starts them, these are infinite.
            value.copy_((0.8 + torch.rand(())) * (1 if path.endswith("max") else -1))
        value += {"A_log": -6.0}.get(path.rpartition(".")[2], 0)
    model.save_pretrained(folder)
    return str(folder)


def with_turned_experts(folder):
    """Qwen3-VL's experts are published as `[experts, inputs, outputs]`."""
    made_by_transformers("qwen3_vl_moe", folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and tensor.shape[1:] in [(48, 32), (32, 24)]:
            tensors[name] = np.ascontiguousarray(tensor.swapaxes(1, 2))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def gemma3_by_transformers(folder):
    """It has transformers' present names, 12 by 12 patches, a pooling head and an untied `lm_head`."""
    tiny_gemma3(folder, tied=False)
    config, processor = (auto.from_pretrained(folder) for auto in (transformers.AutoConfig, transformers.AutoProcessor))
    config.vision_config.image_size, config.vision_config.vision_use_head = 48, True
    for file in folder.iterdir():
        file.unlink()
    torch.manual_seed(0)
    perturb(getattr(transformers, AUTO).from_config(config)).save_pretrained(folder)
    processor.image_processor.size = {"height": 48, "width": 48}
    processor.save_pretrained(folder)
    return str(folder)


WRITERS = {name: functools.partial(made_by_transformers, name) for name in CONFIGS} | {
    "qwen3_vl_moe_turned": with_turned_experts,
    "gemma3": functools.partial(tiny_gemma3, tied=False),  # With tied tables, it would only repeat its last token.
    "gemma3_tied": tiny_gemma3,
    "gemma3_by_transformers": gemma3_by_transformers,
    "idefics3": tiny_vlm,
}
FAMILIES = [*CONFIGS, "gemma3", "idefics3"]


def cases(*in_ci, among=FAMILIES):
    params = [pytest.param(name, marks=() if name in in_ci else pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("source", params, indirect=True)


@pytest.fixture
def source(request, tmp_path):
    return WRITERS[request.param](tmp_path / "source")


def make(source, data=None, kind=VisionLanguageModel, **fields):
    data = VisionPreference(source=ROWS, batch_size=len(ROWS), shuffle=False, microbatch_tokens=1024, **data or {})
    model, loss = kind(pretrained=str(source), **fields), trainer.losses.DPO(reference_free=True)
    return make_trainer(model=model, train_ds=data, train_losses={"dpo": loss})


def their_processor(folder):
    """The newer families' processors also want one for videos, which needs torchvision."""
    kind = json.loads(pathlib.Path(folder, "config.json").read_text())["model_type"]
    if kind in ("gemma3", "idefics3"):
        return transformers.AutoProcessor.from_pretrained(folder)
    name = {"gemma4": "Gemma4", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")

    class Processor(getattr(transformers, f"{name}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            pass

    images = getattr(transformers, f"{'Gemma4' if kind == 'gemma4' else 'Qwen2VL'}ImageProcessorPil")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    others = {"video_processor": None} | ({"feature_extractor": None} if kind == "gemma4" else {})
    parts = {"image_processor": images.from_pretrained(folder), "tokenizer": tokenizer}
    return Processor(**parts, **others, chat_template=tokenizer.chat_template)


def their_inputs(processor, row, answer=None):
    images = [Image.open(io.BytesIO(image)) for image in row.get("images", [row.get("image")]) if image]
    prompt = row["prompt"] if "<image>" in row["prompt"] else "<image>" * len(images) + row["prompt"]
    parts = [part for text in prompt.split("<image>") for part in ({"type": "image"}, {"type": "text", "text": text})]
    chat = [{"role": "user", "content": parts[1:]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    text = processor.apply_chat_template(chat, add_generation_prompt=not answer)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def their_squares(inputs, side):
    """Their pixels as ours are arranged: `[tokens, side, side, 3]`."""
    values = inputs["pixel_values"].numpy()
    if "image_grid_thw" in inputs:
        patches = values.reshape(-1, 2, 2, 3, 2, side // 2, side // 2)
        np.testing.assert_array_equal(patches[:, :, :, :, 0], patches[:, :, :, :, 1])
        return patches[:, :, :, :, 0].transpose(0, 1, 4, 2, 5, 3).reshape(-1, side, side, 3)
    if "image_position_ids" in inputs:
        images, size = [], side // 3
        for patches, places in zip(values, inputs["image_position_ids"].numpy(), strict=True):
            images.append(image := np.zeros((*size * (places.max(0)[::-1] + 1), 3)))
            for patch, (x, y) in zip(patches, places[places[:, 0] >= 0] * size, strict=False):
                image[y : y + size, x : x + size] = patch.reshape(size, size, 3)
    else:
        images = [tile.transpose(1, 2, 0) for tile in values.reshape(-1, *values.shape[-3:]) if tile.any()]
    corners = [(image, y, x) for image in images for y, x in np.ndindex(len(image) // side, image.shape[1] // side)]
    return np.stack([image[y * side :, x * side :][:side, :side] for image, y, x in corners])


def sequences(batch):
    """For each completion: its row of the data, its text, its row of the batch, and where it lies with its prompt."""
    assert batch["example_mask"].sum() == len(ROWS) and batch["example_mask"].sum(1).max() > 1
    for row, slot in np.argwhere(batch["example_mask"]):
        for branch, side in enumerate(["chosen", "rejected"], 1):
            record = ROWS[batch["example_ids"][row, slot]]
            own = (batch["segment_ids"][row] == slot + 1) & np.isin(batch["branch_ids"][row], [0, branch])
            yield record, record[side], row, own


def compare(run, batch, logits, theirs, processor_folder):
    """Checks the tokens, pixels, positions and logits of each completion. Returns their total log-probability."""
    processor, total = their_processor(processor_folder), 0
    for record, answer, row, own in sequences(batch):
        inputs = their_inputs(processor, record, answer)
        np.testing.assert_array_equal(batch["input_ids"][row, own], inputs["input_ids"][0])
        if "pixel_values" in inputs:
            features = batch["feature_ids"][row, own]
            pixels = run.model.normalize(batch["pixels"][row, features[features > 0] - 1])
            np.testing.assert_allclose(pixels, their_squares(inputs, pixels.shape[1]), atol=1e-6)
        if "image_grid_thw" in inputs:
            body = next(module for module in theirs.modules() if hasattr(module, "get_rope_index"))
            positions = batch["positions"][row, own] + batch["rotary_offsets"][row, own].T
            np.testing.assert_array_equal(positions, body.get_rope_index(**inputs)[0][:, 0])
        expected = theirs(**inputs).logits[0]
        np.testing.assert_allclose(logits[row, own], expected.detach(), atol=2e-5)
        labels = torch.tensor(batch["labels"][row, own]).long()
        total -= torch.nn.functional.cross_entropy(expected[:-1], labels[1:], reduction="sum")
    return total


def logits_for(run, params, batch):
    return np.asarray(jax.jit(lambda params: run.model.apply({"params": params}, batch, method="logits"))(params))


def batch_of(run):
    """All pairs in one row."""
    examples = [each.with_values(example_ids=np.int32(n)) for n, each in enumerate(run.train_ds.dataset.examples)]
    sizes = np.array([example.size for example in examples])
    batcher = run.train_ds.batcher(examples[0], sizes, 1, examples)
    packer = dataclasses.replace(batcher.packer, widths=(batcher.packer.round_up(sizes.sum()),))
    (batch,) = each_microbatch(dataclasses.replace(batcher, packer=packer)(examples).arrays)
    return batch


def export(run, params, folder):
    folder.mkdir()
    run.train_ds.export(folder)
    run.model.export(params, folder)
    assert run.model.check_export(params, folder) == 0
    assert list_tensors(folder).keys() == list_tensors(pathlib.Path(run.model.pretrained)).keys()
    return folder


@cases("qwen3_5", "qwen3_vl_moe_turned", "qwen2_5_vl", "gemma4", "gemma4_experts", "gemma3_tied", among=WRITERS)
def test_tokens_pixels_logits_and_gradients_of_packed_pairs_and_the_export(source, tmp_path):
    run, theirs = make(source, freeze_vision=False), reload(source, AUTO)
    params, batch = load(run.model), batch_of(run)

    def log_prob(params, batch):
        logits = run.model.apply({"params": params}, batch, method="logits")
        return run.model.apply({"params": params}, batch).scores.log_prob.sum() / 50, logits

    (ours, logits), grads = jax.device_get(jax.jit(jax.value_and_grad(log_prob, has_aux=True))(params, batch))
    (expected := compare(run, batch, logits, theirs, source) / 50).backward()
    np.testing.assert_allclose(ours, expected.item(), rtol=1e-5)
    run.model.export(grads, tmp_path / "grads")  # They arrive in transformers' own layout.
    grads = dict(reload(tmp_path / "grads", AUTO).named_parameters())
    for name, weight in theirs.named_parameters():
        wanted = weight.detach() if "vision_tower.head" in name or "audio" in name else weight.grad
        np.testing.assert_allclose(grads[name].detach(), wanted, atol=2e-6, rtol=1e-4, err_msg=name)

    folder = export(run, params, tmp_path / "export")
    compare(run, batch, logits, reload(folder, AUTO), folder)


@cases("gemma4_experts")
@pytest.mark.parametrize(
    "fields",
    [
        {},
        pytest.param({"freeze_vision": False}, marks=pytest.mark.slow),
        pytest.param({"freeze_vision": False, "quantize": "nf4"}, marks=pytest.mark.slow),
    ],
)
def test_lora_loads_merged_in_transformers_and_alone_in_peft_and_here(source, fields, tmp_path):
    run = make(source, lora_rank=2, **fields)
    params, batch = with_trained_adapters(load(run.model)), batch_of(run)
    assert any("vision_model" in path and "lora" in path for path in trees.flatten(params)) != run.model.freeze_vision
    logits, folder = logits_for(run, params, batch), export(run, params, tmp_path / "export")
    compare(run, batch, logits, reload(folder, AUTO), folder)
    if "quantize" not in fields:  # Otherwise the source has other weights than those that the adapter was put on.
        compare(run, batch, logits, peft.PeftModel.from_pretrained(reload(source, AUTO), folder / "adapter"), source)
    continued = VisionLanguageModel(pretrained=name_base(folder / "adapter", source), **fields)
    jax.tree.map(np.testing.assert_array_equal, load(continued), params)


@cases("qwen3_vl", "gemma4_experts")
def test_greedy_answers_to_prompts_with_none_one_or_two_images(source):
    run, theirs = make(source), reload(source, AUTO)
    processor = their_processor(source)
    rows = [*ROWS, {"prompt": "it is", "image": ROWS[2]["images"][0]}]
    prompts = [run.train_ds.chat_encoder.prompt(Record(row), Tally()) for row in rows]
    answers = run.model.sampler(max_new_tokens=8, end_ids=())(load(run.model), prompts)
    for row, answer in zip(rows, answers, strict=True):
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        expected = theirs.generate(**their_inputs(processor, row), max_new_tokens=8, **options)
        assert answer.ids == expected.sequences[0, -8:].tolist()
        np.testing.assert_allclose(answer.log_probs, torch.cat(expected.logits).log_softmax(-1).amax(-1), atol=2e-5)
    assert np.abs(np.subtract(answers[0].log_probs, answers[-1].log_probs)).max() > 0.01, "The image has no effect."


@pytest.mark.parametrize(
    ("source", "limits", "areas"),
    [
        ("qwen2_5_vl", {"min_pixels": 1500, "max_pixels": 3000}, (1400, 3000)),
        ("gemma4_experts", {"min_pixels": 3000}, (3000, 140 * 36)),
        ("idefics3", {"max_pixels": 600}, (576, 576)),
    ],
    indirect=["source"],
)
def test_the_exports_processor_scales_images_as_the_limits_did(source, limits, areas, tmp_path):
    run = make(source, limits)
    params = load(run.model)
    folder = export(run, params, tmp_path / "export")
    processor, ours = their_processor(folder), run.train_ds.images.processor
    for size in np.random.default_rng(0).integers(5, 120, (40, 2)):
        image = noise(0, tuple(size))
        inputs = their_inputs(processor, {"prompt": "it", "image": file_of(image)})
        squares = ours.squares(image)
        np.testing.assert_allclose(run.model.normalize(squares), their_squares(inputs, ours.token_size), atol=1e-6)
        assert (inputs["input_ids"] == ours.image_token_id).sum() == len(squares)
        assert areas[0] <= squares[..., 0].size <= areas[1]


@cases("qwen3_5", among=["qwen3_5", "gemma3"])
def test_a_reward_models_export_gives_its_rewards_in_transformers(source, tmp_path):
    run = make(source, kind=VisionRewardModel)
    params, batch = load(run.model), batch_of(run)
    rewards = jax.jit(run.model.apply)({"params": params}, batch).rewards[batch["example_mask"]]
    (folder := tmp_path / "export").mkdir()
    run.train_ds.export(folder)
    run.model.export(params, folder)
    theirs, processor = reload(folder, "AutoModelForSequenceClassification"), their_processor(folder)
    expected = [theirs(**their_inputs(processor, row, answer)).logits.item() for row, answer, *_ in sequences(batch)]
    np.testing.assert_allclose(rewards.ravel(), expected, atol=2e-5)


@cases("qwen3_vl", among=["qwen3_vl", "gemma4", "idefics3"])
@pytest.mark.parametrize("kernel", ["blocks", pytest.param("plain", marks=pytest.mark.slow)])
def test_the_encoder_on_a_decoders_kernels(source, kernel):
    run = make(source, attention=kernel)
    batch = batch_of(run)
    compare(run, batch, logits_for(run, load(run.model), batch), reload(source, AUTO), source)


@cases("qwen3_vl_moe")
def test_the_text_model_alone_has_their_logits(source):
    model = Decoder(pretrained=source)
    np.testing.assert_allclose(logits_of(model, load(model), IDS), their_logits(reload(source, AUTO)), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"new_names": True, "tied": False}])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_export_of_the_text_model_loads_in_the_sources_class(layout, lora_rank, tmp_path):
    source, folder = tiny_gemma3(tmp_path / "source", **layout), tmp_path / "export"
    model = Decoder(pretrained=source, lora_rank=lora_rank)
    params = with_trained_adapters(load(model)) if lora_rank else jax.tree.map(lambda x: 1.1 * x, load(model))
    ours = logits_of(model, params, IDS)
    assert np.abs(ours - their_logits(reload(source, AUTO))).max() > 0.1
    model.export(params, folder)
    loaded = [reload(folder, AUTO)]
    assert loaded[0].config.architectures == [type(loaded[0]).__name__] == ["Gemma3ForConditionalGeneration"]
    if lora_rank:
        loaded.append(peft.PeftModel.from_pretrained(reload(source, AUTO), folder / "adapter"))
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained(name_base(folder / "adapter", source), **EAGER))
    for theirs in loaded:
        np.testing.assert_allclose(ours, their_logits(theirs), atol=2e-5)
