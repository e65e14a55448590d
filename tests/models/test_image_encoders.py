"""`image_finetune` as a user runs it. `tests/parity` compares its numbers with transformers'."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

from tests.data.tasks.test_image_classification import write_folder
from tests.on_devices import train_on_devices
from tests.tiny_vit import tiny_vit
from tests.toy import assert_close, column, logged, train_config
from trainer import __main__ as commands
from trainer import config
from trainer.data import PretrainedImageClassification
from trainer.errors import ConfigError, DataError, ModelError
from trainer.models import ImageClassifier


@pytest.mark.end_to_end
def test_it_learns_predicts_and_goes_on_from_its_export(tmp_path):
    path = write_folder(tmp_path / "greys", light=range(200, 250, 5), dark=range(0, 50, 5))
    fields = [f"train_ds.path={path}", "train_ds.batch_size=4", "schedules.learning_rate=1e-3", "model.dropout=0.1"]
    source = tiny_vit(tmp_path / "model")
    run, state = train_config("image_finetune", tmp_path / "run", f"model.pretrained={source}", *fields)
    assert run.model.check_export(state.all_params, tmp_path / "run/export") == 0

    output = tmp_path / "labels.jsonl"
    assert commands.main(["predict", str(tmp_path / "run"), path, f"--output={output}"]) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert len(rows) == 20 and all(f"/{row['label']}/" in row["image"] for row in rows)

    # The head is kept, and with it the label that this data lacks.
    only_light = write_folder(tmp_path / "more", light=[222])
    again = [f"model.pretrained={tmp_path / 'run/export'}", f"train_ds.path={only_light}", "eval_ds=None"]
    continued = config.build(config.override(config.load("image_finetune"), again))
    assert continued.model.label_names == ("dark", "light")
    jax.tree.map(np.testing.assert_array_equal, continued.init_state().all_params, state.all_params)


def test_class_numbers_do_not_stand_for_the_labels_of_a_head(tmp_path):
    head = {
        "architectures": ["ViTForImageClassification"],
        "id2label": dict(enumerate(["tench", "hen", "crane", "crane"])),
    }
    source = tiny_vit(tmp_path / "model", "vit", **head)

    def labels_of(*labels):
        rows = [{"image": Image.new("L", (4, 4)), "label": label} for label in labels]
        return PretrainedImageClassification(source=rows, checkpoint=source, batch_size=1).label_names

    assert labels_of(0, 1) == ("0", "1") and labels_of("hen", "cat") == ("cat", "hen")
    assert labels_of("Hen", "tench") == ("tench", "hen", "crane", "crane (3)")


def test_a_changed_processor_changes_the_cached_pixels(tmp_path):
    path, source = write_folder(tmp_path / "greys", a=[1], b=[2]), tiny_vit(tmp_path / "model", "vit")
    for side in (16, 8):
        (tmp_path / "model/preprocessor_config.json").write_text(json.dumps({"size": side}))
        pipeline = PretrainedImageClassification(path=path, checkpoint=source, batch_size=1)
        assert pipeline.dataset.examples[0]["image"].shape == (side, side, 3)


@pytest.mark.parametrize(
    ("family", "changes", "images", "error", "message"),
    [
        ("vit", {}, np.zeros((1, 20, 20, 3), np.uint8), ConfigError, "only images of 16 by 16 pixels"),
        ("dinov2", {}, np.zeros((1, 3, 3, 3), np.uint8), ConfigError, "smaller than a patch"),
        ("dinov2", {}, np.zeros((1, 16, 16, 3), np.float32), ConfigError, "must be uint8"),
        ("dinov2", {"use_swiglu_ffn": True}, np.zeros((1, 16, 16, 3), np.uint8), ModelError, "use_swiglu_ffn"),
        ("vit", {"num_channels": 1}, np.zeros((1, 16, 16, 3), np.uint8), ModelError, "num_channels"),
    ],
)
def test_what_the_model_cannot_compute_is_refused(family, changes, images, error, message, tmp_path):
    model = ImageClassifier(pretrained=tiny_vit(tmp_path, family, **changes), labels=["a", "b"])
    with pytest.raises(error, match=message):
        jax.eval_shape(model.init, jax.random.key(0), images)


def test_what_the_processor_cannot_prepare_is_refused(tmp_path):
    rows = [{"image": Image.new("L", (300_000, 1)), "label": "a"}]

    def load():
        PretrainedImageClassification(source=rows, labels=["a", "b"], checkpoint=str(tmp_path), batch_size=1).load()

    tiny_vit(tmp_path)
    with pytest.raises(DataError, match="300000 by 1 pixels is too narrow"):
        load()
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_center_crop": False}))
    with pytest.raises(ModelError, match="all images the same size"):
        load()
    file.unlink()
    with pytest.raises(ModelError, match=r"has no preprocessor_config\.json"):
        load()


@pytest.mark.slow
def test_a_mesh_microbatches_and_bfloat16_change_only_the_rounding(tmp_path):
    fields = [f"model.pretrained={tiny_vit(tmp_path / 'model')}", "model.lora_rank=2", "num_train_steps=3"]
    fields += ["train_metrics.auc=trainer.metrics.RocAuc()", "eval_ds.max_examples=21", "schedules.learning_rate=1e-3"]
    train_config("image_finetune", tmp_path / "one", *fields)
    split = ["sharding.fsdp=2", "sharding.tp=2", "train_ds.microbatch_size=8", "model.remat=True"]
    train_on_devices(8, "image_finetune", tmp_path / "mesh", *fields, *split)
    for name in ("train", "eval"):
        alone, on_mesh = ([row | {"split": 0} for row in logged(tmp_path / run, name)] for run in ("one", "mesh"))
        assert_close(on_mesh, alone, rtol=1e-4)
    assert (tmp_path / "mesh/texts.jsonl").read_text() == (tmp_path / "one/texts.jsonl").read_text()

    train_config("image_finetune", tmp_path / "narrow", *fields, "precision=bfloat16")
    assert_close(column(tmp_path / "narrow", "losses/total"), column(tmp_path / "one", "losses/total"), rtol=0.01)


@pytest.mark.slow
def test_dinov2_learns_the_organs_of_vqa_rad(shared_data, hub_model, tmp_path):
    data = [f"train_ds.path={shared_data}/vqa-rad/train.json", f"eval_ds.path={shared_data}/vqa-rad/test.json"]
    data += ["train_ds.columns={'image': 'image_name', 'label': 'image_organ'}", "train_ds.image_folder=images"]
    short = ["train_ds.image_size=112", "num_train_steps=20", "evals.eval.at_start=True"]
    train_config("image_finetune", tmp_path, f"model.pretrained={hub_model('facebook/dinov2-small')}", *data, *short)
    before, after = column(tmp_path, "metrics/accuracy", "eval")
    assert before < 0.7 < 0.9 < after, logged(tmp_path, "eval")
