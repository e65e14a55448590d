"""Gemma 3's multimodal checkpoints against transformers and peft, with images and as a text model."""

import io
import pathlib

import jax
import numpy as np
import pytest
from PIL import Image

import trainer
from tests.decoding import load, logits_of
from tests.parity.decoders import EAGER, IDS, perturb, reload, their_logits, with_trained_adapters
from tests.tiny import name_base
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vlm import mixed_rows, tiny_vlm
from tests.toy import make_trainer
from trainer.core import trees
from trainer.core.microbatches import each_microbatch
from trainer.data import VisionPreference
from trainer.hf.checkpoint import list_tensors
from trainer.models import Decoder, VisionLanguageModel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

AUTO, ROWS = "AutoModelForImageTextToText", mixed_rows()


def saved_by_transformers(folder):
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


def make(source, **fields):
    data = VisionPreference(source=ROWS, batch_size=len(ROWS), shuffle=False, microbatch_tokens=512)
    model, loss = VisionLanguageModel(pretrained=str(source), **fields), trainer.losses.DPO(reference_free=True)
    return make_trainer(model=model, train_ds=data, train_losses={"dpo": loss})


def their_inputs(processor, row, answer=None):
    images = [Image.open(io.BytesIO(image)) for image in row.get("images", [row.get("image")]) if image]
    prompt = row["prompt"] if "<image>" in row["prompt"] else "<image>" * len(images) + row["prompt"]
    parts = [part for text in prompt.split("<image>") for part in ({"type": "image"}, {"type": "text", "text": text})]
    chat = [{"role": "user", "content": parts[1:]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    text = processor.apply_chat_template(chat, add_generation_prompt=not answer)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def compare(run, batch, logits, theirs, processor_folder):
    """Checks the tokens, pixels and logits of each completion on its own. Returns their total log-probability."""
    processor, total, seen = transformers.AutoProcessor.from_pretrained(processor_folder), 0, 0
    for row, slot in np.argwhere(batch["example_mask"]):
        for branch, side in enumerate(["chosen", "rejected"], 1):
            record = ROWS[batch["example_ids"][row, slot]]
            inputs = their_inputs(processor, record, record[side])
            own = (batch["segment_ids"][row] == slot + 1) & np.isin(batch["branch_ids"][row], [0, branch])
            np.testing.assert_array_equal(batch["input_ids"][row, own], inputs["input_ids"][0])
            if "pixel_values" in inputs:
                features = batch["feature_ids"][row, own]
                tiles = batch["tiles"][row, features[features > 0][::16] // 16]
                pixels = run.model.vision_architecture.normalize(tiles)
                np.testing.assert_allclose(pixels, inputs["pixel_values"].permute(0, 2, 3, 1), atol=1e-6)
            expected = theirs(**inputs).logits[0]
            np.testing.assert_allclose(logits[row, own], expected.detach(), atol=2e-5)
            labels = torch.tensor(batch["labels"][row, own]).long()
            total -= torch.nn.functional.cross_entropy(expected[:-1], labels[1:], reduction="sum")
            seen += 1
    assert seen == 2 * len(ROWS) and batch["example_mask"].sum(1).max() > 1
    return total


def batch_of(run):
    (batch,) = each_microbatch(next(iter(run.train_ds)))
    return batch


def export(run, params, folder):
    folder.mkdir()
    run.train_ds.export(folder)
    run.model.export(params, folder)
    assert run.model.check_export(params, folder) == 0
    assert list_tensors(folder).keys() == list_tensors(pathlib.Path(run.model.pretrained)).keys()
    return folder


@pytest.mark.parametrize("write", [tiny_gemma3, pytest.param(saved_by_transformers, marks=pytest.mark.slow)])
def test_tokens_pixels_logits_and_gradients_of_packed_pairs_and_the_export(write, tmp_path):
    source = write(tmp_path / "source")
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
        wanted = weight.detach() if "vision_tower.head" in name else weight.grad
        np.testing.assert_allclose(grads[name].detach(), wanted, atol=2e-6, rtol=1e-4, err_msg=name)

    folder = export(run, params, tmp_path / "export")
    compare(run, batch, logits, reload(folder, AUTO), folder)


@pytest.mark.slow
@pytest.mark.parametrize("freeze_vision", [True, False])
def test_lora_loads_merged_in_transformers_and_alone_in_peft_and_here(freeze_vision, tmp_path):
    run = make(source := tiny_gemma3(tmp_path / "source"), lora_rank=2, freeze_vision=freeze_vision)
    params, batch = with_trained_adapters(load(run.model)), batch_of(run)
    assert any("vision_model" in path and "lora" in path for path in trees.flatten(params)) != freeze_vision
    logits = np.asarray(jax.jit(lambda params: run.model.apply({"params": params}, batch, method="logits"))(params))
    folder = export(run, params, tmp_path / "export")
    compare(run, batch, logits, reload(folder, AUTO), folder)
    compare(run, batch, logits, peft.PeftModel.from_pretrained(reload(source, AUTO), folder / "adapter"), source)
    continued = VisionLanguageModel(pretrained=name_base(folder / "adapter", source), freeze_vision=freeze_vision)
    jax.tree.map(np.testing.assert_array_equal, load(continued), params)


@pytest.mark.parametrize("write", [tiny_gemma3, pytest.param(tiny_vlm, marks=pytest.mark.slow)])
def test_greedy_answers_to_prompts_with_none_one_or_two_images(write, tmp_path):
    """With tied tables, a random Gemma would only repeat its last token."""
    source = write(tmp_path, **({"tied": False} if write is tiny_gemma3 else {}))
    run, theirs = make(source), reload(source, AUTO)
    processor, tokenizer = transformers.AutoProcessor.from_pretrained(source), run.train_ds.loaded_tokenizer
    rows = [*ROWS, {"prompt": "it is", "image": ROWS[2]["images"][0]}]
    expected = []
    for row in rows:
        if write is tiny_vlm:
            processor.image_processor.do_image_splitting = False
        inputs = their_inputs(processor, row)
        ids = theirs.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
        expected.append(tokenizer.decode([i for i in ids if i < tokenizer.vocab_size], skip_special_tokens=True))
    assert expected[0] != expected[-1], "The answer doesn't depend on the image."
    answers = run.predict(rows, step=run.init_state(), max_new_tokens=8)
    assert [answer["text"] for answer in answers] == expected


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
