import jax
import numpy as np
import pytest

import trainer
from tests.tiny_vlm import TOKENS_PER_TILE, mixed_rows, noise, tiny_vlm
from tests.toy import assert_close, make_trainer
from trainer.core.microbatches import each_microbatch
from trainer.data import VisionPreference, VisionSFT
from trainer.errors import DataError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vlm(tmp_path_factory.mktemp("vlm"))


def make(folder, cls=VisionSFT, rows=None, **fields):
    loss = trainer.losses.CausalLM() if cls is VisionSFT else trainer.losses.DPO(reference_free=True)
    ds = cls(source=rows or mixed_rows(), **{"batch_size": 4, "shuffle": False} | fields)
    return make_trainer(
        model=trainer.models.VisionLanguageModel(pretrained=folder), train_ds=ds, train_losses={"a": loss}
    )


@pytest.mark.end_to_end
@pytest.mark.parametrize("cls", [VisionSFT, VisionPreference])
def test_rows_with_none_one_or_two_images_give_the_same_packed_together_as_apart(folder, cls):
    results = []
    for tokens in (32, 512):
        run = make(folder, cls, microbatch_tokens=tokens)
        context = jax.jit(run.trainstep.compute_gradients)(state := run.init_state(), next(iter(run.train_ds)))
        results.append((context.loss_total, context.grads))
    assert_close(*results, rtol=1e-4)
    assert "vision_model" not in state.params and "vision_model" not in state.opt_state[0].mu


def test_a_pairs_image_is_in_the_batch_once(folder):
    (batch,) = each_microbatch(next(iter(make(folder, VisionPreference, mixed_rows()[:1], batch_size=1).train_ds)))
    assert batch["tiles"].shape[:2] == (1, 1) and np.count_nonzero(batch["feature_ids"]) == TOKENS_PER_TILE


def test_16_image_tokens_with_a_limit_of_12_are_dropped_and_counted(folder):
    dataset = make(folder, max_length=12, use_chat_template=False).train_ds.dataset
    assert len(dataset) == 1 and any(note.startswith("3 dropped") for note in dataset.notes)


def test_a_missing_image_is_reported_with_its_row_and_paths_follow_the_file(folder, tmp_path):
    noise(0).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("image,prompt,completion\na.png,what,it\nb.png,what,it\n")
    with pytest.raises(DataError, match=r"rows\.csv, line 3: the image .*b\.png doesn't exist"):
        VisionSFT(path=str(tmp_path / "rows.csv"), processor=folder, batch_size=1).load()
