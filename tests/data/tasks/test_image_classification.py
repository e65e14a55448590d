import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.toy import logged, train_config, write_rows
from trainer.data import HeldOut, ImageClassification, RandomCrop, RandomFlip, sample_path
from trainer.errors import DataError


def write_folder(root, **greys):
    for name, values in greys.items():
        (root / name).mkdir(parents=True)
        for value in values:
            Image.new("L", (6, 4), value).save(root / name / f"{value}.png")
    return str(root)


def test_a_folder_for_each_class_gives_the_labels_and_counts_what_is_odd(tmp_path):
    path = write_folder(tmp_path / "pets", dog=[200, 210], cat=[10, 20, 30])
    (tmp_path / "pets/cat/notes.txt").write_text("no image")
    pipeline = ImageClassification(path=path, image_size=4, batch_size=5, shuffle=False)
    batch = next(iter(pipeline))
    assert pipeline.label_names == ("cat", "dog") and batch["image"].shape == (5, 4, 4, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == [10, 20, 30, 200, 210] and batch["labels"].tolist() == [0, 0, 0, 1, 1]
    notes = "\n".join(pipeline.dataset.notes)
    assert "2 labels: 'cat' 3, 'dog' 2" in notes and "5 are not square" in notes and "1 files passed over" in notes
    _, held = HeldOut(path=write_folder(tmp_path / "more", dog=[220])).take_from(pipeline.dataset)
    assert held.examples[0]["labels"] == 1
    moved = ImageClassification(path=(tmp_path / "pets").rename(tmp_path / "moved"), image_size=4, batch_size=5)
    assert moved.dataset.fingerprint == pipeline.dataset.fingerprint


def test_rows_name_their_images_and_parquet_names_its_classes(tmp_path):
    write_folder(tmp_path, a=[1], b=[2])
    write_rows(
        tmp_path / "metadata.jsonl", [{"file_name": "a/1.png", "label": 7}, {"file_name": "b/2.png", "label": 10}]
    )
    assert ImageClassification(path=str(tmp_path), batch_size=1).label_names == ("7", "10")
    sample = ImageClassification(path=sample_path("shape_classes.parquet"), batch_size=1)
    assert sample.label_names == ("circle", "cross", "triangle")


def test_a_wrong_folder_or_image_is_named(tmp_path):
    path = write_folder(tmp_path / "train", cat=[1], dog=[2])
    with pytest.raises(DataError, match=r"holds the splits \['train'\]"):
        ImageClassification(path=str(tmp_path), batch_size=1).load()
    (tmp_path / "train/cat/broken.png").write_text("no image")
    with pytest.raises(DataError, match=r"broken\.png is not in an image format"):
        ImageClassification(path=path, batch_size=1).load()
    assert len(ImageClassification(path=path, skip_bad_rows=True, batch_size=1).load()) == 2
    (tmp_path / "train/cat/broken.png").rename(tmp_path / "train/loose.png")
    with pytest.raises(DataError, match=r"loose\.png: the image has no label"):
        ImageClassification(path=path, batch_size=1).load()


def test_crops_and_flips_are_those_of_numpy_and_pillow():
    image, rng = np.arange(12, dtype=np.uint8).reshape(3, 4), np.random.default_rng(0)

    def seen(transform):
        return {transform.random_map({"image": image}, rng)["image"].tobytes() for _ in range(200)}

    padded = np.pad(image, 1, "edge")
    assert seen(RandomCrop(padding=1)) == {
        padded[y : y + 3, x : x + 4].tobytes() for y, x in itertools.product(range(3), repeat=2)
    }
    assert seen(RandomCrop(size=3)) == {image[:, :3].tobytes(), image[:, 1:].tobytes()}
    assert seen(RandomFlip()) == {image.tobytes(), ImageOps.mirror(Image.fromarray(image)).tobytes()}


@pytest.mark.end_to_end
def test_the_config_learns_its_sample(tmp_path):
    small = ["model.widths=[16,16]", "train_ds.image_size=16", "schedules.learning_rate.peak=1e-2", "num_epochs=20"]
    train_config("image_classify", tmp_path, *small)
    assert logged(tmp_path, "eval")[-1]["metrics/accuracy"] > 0.9
