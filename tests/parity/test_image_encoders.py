"""`image_finetune` against transformers and peft: the pixels, the first loss and gradient, and the export."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.tiny import name_base
from tests.tiny_vit import tiny_vit
from tests.toy import column, train_config
from trainer import config
from trainer.core import trees

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

LABELS = {"id2label": {0: "cat", 1: "dog", 2: "eel"}, "label2id": {"cat": 0, "dog": 1, "eel": 2}}
SIZES = [(41, 30), (23, 57), (9, 9)]
PUBLISHED = ["google/vit-base-patch16-224", "facebook/dinov2-small"]


@pytest.fixture
def photos(tmp_path):
    """One image of each class, in the order of the classes."""
    random, paths = np.random.default_rng(0), []
    for name, size in zip(LABELS["label2id"], SIZES, strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        paths.append(str(tmp_path / "photos" / name / "photo.png"))
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(paths[-1])
    return paths


def fields(source, folder):
    return [f"model.pretrained={source}", f"train_ds.path={folder / 'photos'}", "train_ds.batch_size=3", "eval_ds=None"]


def with_new_head(source):
    return transformers.AutoModelForImageClassification.from_pretrained(source, **LABELS, ignore_mismatched_sizes=True)


def assert_same_predictions(run, photos, **arguments):
    theirs = transformers.pipeline("image-classification", **arguments)(photos)
    for ours, ranked in zip(run.predict(photos), theirs, strict=True):
        assert ours["label"] == ranked[0]["label"]
        assert ours["scores"] == pytest.approx({each["label"]: each["score"] for each in ranked}, abs=1e-5)


@pytest.mark.parametrize("source", ["vit", "dinov2", *(pytest.param(n, marks=pytest.mark.slow) for n in PUBLISHED)])
def test_the_first_update_and_the_export(source, photos, hub_model, tmp_path):
    source = hub_model(source) if source in PUBLISHED else tiny_vit(tmp_path / "source", source)
    run = config.build(config.override(config.load("image_finetune"), fields(source, tmp_path)))
    start = jax.device_get(run.init_state().all_params)

    theirs = with_new_head(source)
    theirs.classifier.load_state_dict({name: torch.tensor(leaf) for name, leaf in start["classifier"].items()})
    processor, images = transformers.AutoImageProcessor.from_pretrained(source), list(map(Image.open, photos))
    expected = theirs(**processor(images, return_tensors="pt"), labels=torch.arange(3))
    expected.loss.backward()

    pixels = np.stack([example["image"] for example in run.datasets.train.examples])
    unscaled = processor(images, do_rescale=False, do_normalize=False, return_tensors="np").pixel_values
    np.testing.assert_array_equal(pixels.transpose(0, 3, 1, 2), unscaled, strict=True)

    def loss(params):
        return -jax.nn.log_softmax(run.model.apply({"params": params}, pixels)["logits"]).diagonal().mean()

    names = run.model.weight_names()
    their_grads = {names.canonical(name): x.grad for name, x in theirs.named_parameters() if x.grad is not None}
    largest = max(float(grad.abs().max()) for grad in their_grads.values())
    for path, grad in trees.flatten(jax.device_get(jax.jit(jax.grad(loss))(start))).items():
        for index, name in names.tensors(path, grad.shape).items():
            wanted = their_grads.pop(names.canonical(name))
            np.testing.assert_allclose(grad[index], wanted, rtol=1e-4, atol=1e-5 * largest, err_msg=name)
    assert not their_grads

    steps = ["num_train_steps=2", "schedules.learning_rate=1e-5"]
    run, _ = train_config("image_finetune", tmp_path / "run", *fields(source, tmp_path), *steps)
    assert column(tmp_path / "run", "losses/total")[0] == pytest.approx(expected.loss.item(), rel=1e-5)
    export = tmp_path / "run/export"
    _, info = transformers.AutoModelForImageClassification.from_pretrained(export, output_loading_info=True)
    assert not any(info.values()), info
    assert_same_predictions(run, photos, model=str(export))

    # Other programs know the tensors by the names under which transformers saves them.
    theirs.save_pretrained(tmp_path / "theirs")
    written, saved = (safetensors.numpy.load_file(f / "model.safetensors") for f in (export, tmp_path / "theirs"))
    assert written.keys() == saved.keys() - {"dinov2.embeddings.mask_token"}


@pytest.mark.parametrize(("family", "size"), [("vit", None), ("dinov2", 34)])
def test_an_adapter_loads_in_peft_and_here(family, size, photos, tmp_path):
    source, export = tiny_vit(tmp_path / "source", family), tmp_path / "run/export"
    settings = [f"train_ds.image_size={size}", "num_train_steps=3", "schedules.learning_rate=3e-3"]
    run, state = train_config(
        "image_finetune", tmp_path / "run", *fields(source, tmp_path), "model.lora_rank=2", *settings
    )
    assert_same_predictions(run, photos, model=str(export))
    adapted = peft.PeftModel.from_pretrained(with_new_head(source), export / "adapter")
    assert_same_predictions(run, photos, model=adapted, image_processor=str(export))

    adapted.save_pretrained(tmp_path / "by_peft")
    for adapter in (name_base(export / "adapter", source), tmp_path / "by_peft"):
        cfg = config.override(config.load("image_finetune"), [*fields(adapter, tmp_path), *settings])
        jax.tree.map(np.testing.assert_array_equal, config.build(cfg).init_state().all_params, state.all_params)
