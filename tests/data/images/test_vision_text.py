import numpy as np
import pytest

from experiments.vision_lm.unigram_baseline import baselines
from tests.tiny_vlm import noise
from tests.toy import assert_close, logged, train_config, write_rows
from trainer.data import HeldOut, PatchCodebook, VisionText
from trainer.errors import DataError

PARTS = ("text_loss", "vision_loss", "text_accuracy", "vision_accuracy")
SMALL = ["model.width=32", "model.depth=1"]


def test_a_codebook_with_enough_codes_gives_the_image_back(tmp_path):
    colors = np.random.RandomState(0).randint(0, 256, (5, 3)).astype(np.uint8)
    images = colors[np.random.RandomState(1).randint(0, 5, (6, 4, 4))].repeat(2, 1).repeat(2, 2)
    PatchCodebook.fit(images, patch_size=2, codes=5, seed=0).save(tmp_path / "book.npy")
    book = PatchCodebook.load(str(tmp_path / "book.npy"))
    np.testing.assert_array_equal(book.decode(book.encode(images[0])), images[0])


def test_a_folder_of_captioned_images_fits_its_codebook_on_the_training_images_only(tmp_path):
    for n in range(5):
        noise(n).save(tmp_path / f"{n}.png")
        (tmp_path / f"{n}.txt").write_text(f"picture {n}")
    train, held = HeldOut(share=0.2).take_from(VisionText(path=str(tmp_path), batch_size=2).dataset)
    assert "fitted on 4 training images" in train.notes[-1] and held.pipeline.codebook is train.pipeline.codebook


def test_16_image_tokens_with_a_limit_of_12_are_dropped_and_counted():
    with pytest.raises(DataError, match="1 dropped: 16 image tokens"):
        VisionText(source=[{"image": noise(0), "text": "a"}], image_size=16, max_length=12, batch_size=1).load()


@pytest.mark.end_to_end
def test_each_part_keeps_its_own_denominator_under_accumulation(tmp_path):
    random = np.random.RandomState(0)
    rows = [
        {
            "input_ids": random.randint(0, 99, n).tolist(),
            "attention_mask": [1] * n,
            "label_vision_mask": [int(0 < i < k) for i in range(n)],
        }
        for n, k in [(30, 25), (9, 0), (20, 4), (28, 28)]
    ]
    fields = [
        *SMALL,
        f"train_ds.path={write_rows(tmp_path / 'a.jsonl', rows)}",
        "train_ds.batch_size=4",
        "eval_ds=None",
    ]
    results = []
    for tokens in (32, 128):
        train_config(
            "vision_lm", tmp_path / str(tokens), *fields, "num_train_steps=2", f"train_ds.microbatch_tokens={tokens}"
        )
        results.append(
            [[row[f"metrics/{name}"] for name in (*PARTS, "grad_norm")] for row in logged(tmp_path / str(tokens))]
        )
    assert_close(*results)


@pytest.mark.end_to_end
def test_the_sample_beats_the_unigram_baseline_and_shows_its_images(tmp_path):
    run, _ = train_config("vision_lm", tmp_path, *SMALL, "num_train_steps=80", "schedules.learning_rate=1e-2")
    for name, baseline in baselines(run.datasets.train, run.datasets.evals["eval"]).items():
        assert logged(tmp_path, "eval")[0][f"metrics/{name}"] < baseline
    assert run.evaluate()["eval"]["summaries/images"].pixels.shape == (4, 136, 3 * 136, 3)
    assert (tmp_path / "export" / "codebook.npy").exists()
