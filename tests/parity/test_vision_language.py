"""Pixels, tokens, logits and gradients against transformers' Idefics3, on real JPEGs."""

import jax
import numpy as np
import pytest
from PIL import Image

from tests.parity.test_vision_families import their_squares
from tests.tiny_vlm import tiny_vlm
from tests.toy import logged, train_config, write_rows
from trainer import config
from trainer.core.microbatches import each_microbatch

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, ANSWER = "What is in it?", "the lung"


@pytest.fixture
def jpegs(shared_data):
    files = sorted((shared_data / "vqa-rad" / "images").iterdir())
    return [str(next(file for file in files if fits(*Image.open(file).size))) for fits in (int.__gt__, int.__lt__)]


def their_inputs(folder, images, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    question = [*({"type": "image"} for _ in images), {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}]
    pictures = [[Image.open(image) for image in images]]
    text = processor.apply_chat_template(chat)
    return processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt", **options)


def their_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def overrides(source, images, folder):
    rows = write_rows(folder / "rows.jsonl", [{"images": images, "prompt": QUESTION, "completion": ANSWER}])
    return [f"model.pretrained={source}", f"train_ds.path={rows}", "train_ds.batch_size=1", "eval_ds=None"]


def assert_same_outputs(run, params, model, inputs):
    batch = next(each_microbatch(next(iter(run.train_ds))))
    length, pixels = inputs["input_ids"].shape[1], run.model.normalize(batch["pixels"][0])
    np.testing.assert_array_equal(batch["input_ids"][0, :length], inputs["input_ids"][0])
    np.testing.assert_allclose(pixels, their_squares(inputs, pixels.shape[1]), atol=1e-6)
    with torch.no_grad():
        expected = model(**inputs).logits[0].numpy()
    ours = jax.jit(lambda params: run.model.apply({"params": params}, batch, method="logits"))(params)
    np.testing.assert_allclose(ours[0, :length], expected, atol=1e-4 * np.abs(expected).max())
    return torch.tensor(batch["labels"][:, :length]).long()


@pytest.mark.parametrize("split", [False, True])
def test_a_tiny_model_matches_before_and_after_an_update(split, jpegs, tmp_path):
    source, workdir = tiny_vlm(tmp_path / "source"), tmp_path / "run"
    changes = [f"train_ds.split_images={split}", "model.freeze_vision=False", "schedules.learning_rate=1e-2"]
    run, state = train_config("vlm_sft", workdir, *overrides(source, jpegs, tmp_path), *changes)
    model, inputs = their_model(source), their_inputs(source, jpegs, do_image_splitting=split)
    labels = assert_same_outputs(run, run.init_state().all_params, model, inputs)
    (loss := model(**inputs, labels=labels).loss).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    ours = [logged(workdir)[0][name] for name in ("losses/total", "metrics/grad_norm")]
    np.testing.assert_allclose(ours, [loss.item(), norm], rtol=1e-4)
    # The export's own processor has to prepare the images as training did.
    assert_same_outputs(run, state.all_params, their_model(workdir / "export"), their_inputs(workdir / "export", jpegs))


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_smolvlm_matches_at_its_own_resolution(split, jpegs, hub_model, tmp_path):
    changes = [f"train_ds.split_images={split}", "train_ds.tile_size=512", "train_ds.image_size=1024"]
    fields = overrides(hub_model(SMOLVLM), jpegs[:1], tmp_path)
    run = config.build(config.override(config.load("vlm_sft"), [*fields, *changes]))
    inputs = their_inputs(SMOLVLM, jpegs[:1], do_image_splitting=split, size={"longest_edge": 1024})
    params = run.trainstep.init(run.train_ds.element_spec, skip_optimizer=True).all_params
    assert_same_outputs(run, params, their_model(SMOLVLM), inputs)
