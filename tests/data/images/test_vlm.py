import json
import shutil

import jax
import numpy as np
import pytest

import trainer
from tests.decoding import load
from tests.tiny_gemma3 import tiny_gemma3
from tests.tiny_vlm import TOKENS_PER_TILE, mixed_rows, noise, tiny_vlm
from tests.toy import assert_close, make_trainer
from trainer.core import trees
from trainer.core.microbatches import each_microbatch
from trainer.core.quantized import Quantized
from trainer.data import VisionPreference, VisionSFT
from trainer.errors import ConfigError, DataError, ModelError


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


def test_tiles_have_the_checkpoints_own_size(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "large")
    settings = json.loads((copy / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").write_text(json.dumps(settings | {"max_image_size": {"longest_edge": 512}}))
    assert VisionSFT(processor=str(copy), batch_size=1).images.processor.tile_size == 512


def test_a_pairs_image_is_in_the_batch_once(folder):
    (batch,) = each_microbatch(
        next(iter(make(folder, VisionPreference, mixed_rows()[:1], batch_size=1, split_images=False).train_ds))
    )
    assert (
        batch["pixels"].shape[:2] == (1, TOKENS_PER_TILE) and np.count_nonzero(batch["feature_ids"]) == TOKENS_PER_TILE
    )


def test_16_image_tokens_with_a_limit_of_12_are_dropped_and_counted(folder):
    dataset = make(folder, max_length=12, use_chat_template=False).train_ds.dataset
    assert len(dataset) == 1 and any(note.startswith("3 dropped") for note in dataset.notes)


def test_a_missing_image_is_reported_with_its_row_and_paths_follow_the_file(folder, tmp_path):
    noise(0).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("image,prompt,completion\na.png,what,it\nb.png,what,it\n")
    with pytest.raises(DataError, match=r"rows\.csv, line 3: the image .*b\.png doesn't exist"):
        VisionSFT(path=str(tmp_path / "rows.csv"), processor=folder, batch_size=1).load()


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return tiny_gemma3(tmp_path_factory.mktemp("gemma3"))


@pytest.mark.parametrize("use_chat_template", [False, True])
def test_gemma3s_own_marker_and_ours_give_the_same_tokens(gemma3, use_chat_template):
    rows = [
        {"image": noise(0), "prompt": f"it{mark}is", "completion": " blue"} for mark in ("<image>", "<start_of_image>")
    ]
    pipeline = make(gemma3, rows=rows, use_chat_template=use_chat_template).train_ds
    texts = [pipeline.loaded_tokenizer.decode(each.tokens["input_ids"]) for each in pipeline.dataset.examples]
    assert texts[0] == texts[1] and f"it\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\nis" in texts[0]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"split_images": True}, ConfigError, "split_images would need pan and scan"),
        ({"max_pixels": 900}, ConfigError, "takes only images of 1,024 pixels"),
        ({"tile_size": 16}, ConfigError, "tile_size is 16, but .* takes only images of 32 pixels"),
        ({"rows": [{"prompt": "<image_soft_token>", "completion": "it"}]}, DataError, "may stand only for one of"),
        ({"rows": [{"prompt": "<start_of_image>", "completion": "it"}]}, DataError, "the prompt marks 1 image"),
    ],
)
def test_what_gemma3_cannot_show_is_refused(gemma3, fields, error, message):
    with pytest.raises(error, match=message):
        make(gemma3, **fields).train_ds.load()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("preprocessor_config.json", {"do_pan_and_scan": True}, "sets do_pan_and_scan=True"),
        ("preprocessor_config.json", {"size": {"height": 32, "width": 64}}, "sets size=.*, but its encoder takes 32"),
        ("config.json", {"eoi_token_index": 5}, "doesn't give '<end_of_image>' the model's id, 5"),
        ("config.json", {"mm_tokens_per_image": 9}, "sets mm_tokens_per_image=9"),
        (
            "config.json",
            {"model_type": "mistral3"},
            "'mistral3', and images are implemented only for gemma3, gemma4",
        ),
    ],
)
def test_a_checkpoint_whose_images_would_differ_is_refused(file, changes, message, tmp_path):
    tiny_gemma3(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        run = make(str(tmp_path))
        run.model.check_pipeline(run.train_ds)


@pytest.mark.slow
@pytest.mark.parametrize("freeze_vision", [True, False])
def test_quantized_weights_give_the_gradients_of_their_values(gemma3, freeze_vision):
    model = trainer.models.VisionLanguageModel(
        pretrained=gemma3, lora_rank=2, quantize="nf4", freeze_vision=freeze_vision
    )
    batch = next(each_microbatch(next(iter(make(gemma3).train_ds))))
    frozen, trained = trees.partition(load(model), model.is_frozen)
    frozen = trees.flatten(frozen)
    values = {path: leaf.values() if isinstance(leaf, Quantized) else leaf for path, leaf in frozen.items()}
    assert isinstance(frozen["vision_model.layers.fc1.weight"], Quantized)

    @jax.jit
    @jax.grad
    def gradients(trained, frozen):
        return model.apply({"params": trees.unflatten(trees.flatten(trained) | frozen)}, batch).scores.log_prob.sum()

    assert_close(gradients(trained, frozen), gradients(trained, values), rtol=1e-4, atol=1e-5)


def test_a_decoder_refuses_a_pipeline_that_reads_images(gemma3):
    with pytest.raises(ConfigError, match=r"Use trainer\.models\.VisionLanguageModel"):
        trainer.models.Decoder(pretrained=gemma3).check_pipeline(make(gemma3).train_ds)
