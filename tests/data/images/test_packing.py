"""How images are packed, and how often they are encoded."""

import dataclasses
import shutil
import types

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import trainer
from tests.tiny_vision import encoded_tokens, tiny_vision, write_settings
from tests.tiny_vlm import file_of, noise
from tests.toy import column, make_trainer
from trainer.core.microbatches import each_microbatch
from trainer.data import Unpaired, VisionPreference, VisionSFT
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError, DataError
from trainer.models import VisionLanguageModel
from trainer.tokens.images import TokenImage, fill_buffers, most_buffers, rotary_offsets

SIZES = [(40, 30), (20, 50), (33, 17)]
IMAGES = [file_of(noise(seed, size)) for seed, size in enumerate(SIZES)]
# Rows with the same image are far apart, and their texts part before it.
ROWS = [
    {"image": IMAGES[n % 3], "prompt": f"{n} is<image>", "completion": " it", "chosen": " it", "rejected": " blue"}
    for n in range(6)
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision("qwen2_5_vl", tmp_path_factory.mktemp("qwen"))


def tokens_of_all_images(pipeline):
    return sum(np.prod(pipeline.images.processor.grids(size)) for size in SIZES)


def test_the_positions_after_an_image_go_on_from_its_longer_side():
    image = TokenImage(digest="0", grids=[(2, 3)], largest_part=6, squares=None)
    is_image = np.repeat([False, True, False], [3, 6, 1])
    positions = np.arange(10)[:, None] + rotary_offsets(is_image, [image])
    expected = [(2, 2, 2), (3, 3, 3), (3, 3, 4), (3, 3, 5), (3, 4, 3), (3, 4, 4), (3, 4, 5), (6, 6, 6)]
    np.testing.assert_array_equal(positions[2:], expected)
    assert rotary_offsets(is_image[9:], [image]).tolist() == [[-3] * 3], "In a tree, it lies in another example."


@pytest.mark.parametrize("seed", range(20))
def test_every_part_lies_whole_in_one_buffer(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, (length := int(random.integers(1, 30))) + 1, random.integers(1, 20)).tolist()
    buffers = fill_buffers(sizes, length)
    assert len(buffers) <= most_buffers(sum(sizes), length)
    assert sorted(buffers[buffers > 0]) == list(range(1, sum(sizes) + 1))
    for first, size in zip(np.cumsum([1, *sizes]), sizes, strict=False):
        ((buffer, place),) = np.argwhere(buffers == first)
        assert buffers[buffer, place : place + size].tolist() == list(range(first, first + size))


def test_examples_with_one_image_share_a_row_wherever_it_stands(qwen):
    pipeline = VisionSFT(source=ROWS, processor=qwen, batch_size=6, microbatch_tokens=96)
    dataset = dataclasses.replace(pipeline.dataset, sharing=Sharing(None))
    microbatches = list(each_microbatch(dataset.collator(1)(dataset.updates()[0]).arrays))
    assert len(microbatches) > 1
    assert sum((each["image_buffers"] > 0).sum() for each in microbatches) == tokens_of_all_images(pipeline)


@pytest.mark.parametrize("streaming", [False, True])
def test_no_size_of_image_changes_the_shapes_of_a_batch(qwen, streaming):
    sizes = np.random.default_rng(0).integers(8, 70, (40, 2))
    rows = [ROWS[0] | {"image": file_of(noise(0, tuple(size)))} for size in sizes]
    pipeline = VisionSFT(source=rows, batch_size=4, streaming=streaming, max_length=128)
    run = make_trainer(
        model=VisionLanguageModel(pretrained=qwen), train_ds=pipeline, train_losses={"lm": trainer.losses.CausalLM()}
    )
    assert len({str(jax.tree.map(np.shape, batch.arrays)) for batch in run._plan.first_batches(10)}) == 1


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("kind", "loss"),
    [(VisionPreference, trainer.losses.DPO()), pytest.param(Unpaired, trainer.losses.KTO(), marks=pytest.mark.slow)],
)
def test_the_reference_takes_the_frozen_encoders_output_from_the_step(qwen, kind, loss, tmp_path):
    counts = {}
    for in_step in (True, False):
        size = 6 if kind is VisionPreference else 12
        pipeline = kind(
            source=ROWS, batch_size=size, microbatch_tokens=512, **{} if in_step else {"reference_in_step": False}
        )
        fields = {"model": VisionLanguageModel(pretrained=qwen), "train_losses": {"loss": loss}, "num_train_steps": 2}
        run = make_trainer(workdir=tmp_path / str(in_step), train_ds=pipeline, **fields)
        with encoded_tokens() as encoded:
            run.train()
        counts[in_step] = sum(encoded) / tokens_of_all_images(run.train_ds)
    assert counts[True] == 2 < counts[False]
    in_step, before = (column(tmp_path / name, "losses/total") for name in ("True", "False"))
    np.testing.assert_allclose(in_step, before, rtol=1e-4)
    assert in_step[1] != in_step[0]


@pytest.mark.end_to_end
def test_a_teacher_sees_the_images_through_its_own_encoder(qwen, tmp_path):
    # The teacher differs from the student only in its encoder.
    teacher = shutil.copytree(qwen, tmp_path / "teacher")
    tensors = safetensors.numpy.load_file(teacher / "model.safetensors")
    tensors["model.visual.patch_embed.proj.weight"] *= -1
    safetensors.numpy.save_file(tensors, teacher / "model.safetensors")
    pipeline = trainer.rl.OnPolicy(source=ROWS, batch_size=6, sampled_share=0.5, max_new_tokens=3)
    losses = {"distill": trainer.losses.Distillation(teacher=str(teacher))}
    fields = {"model": VisionLanguageModel(pretrained=qwen), "optimizer": optax.sgd(0.0), "num_train_steps": 2}
    make_trainer(workdir=tmp_path / "run", train_ds=pipeline, train_losses=losses, **fields).train()
    on_data, on_samples = column(tmp_path / "run", "losses/total")
    assert (
        on_data > 1e-4 and on_samples > 1e-4 and column(tmp_path / "run", "metrics/completions/sampled_ratio") == [0, 1]
    )


@pytest.mark.parametrize(
    ("family", "fields", "error", "message"),
    [
        ("qwen3_vl", {"tile_size": 32}, ConfigError, "sees an image whole, so it takes no tile_size"),
        ("qwen3_vl", {"min_pixels": 9, "max_pixels": 8}, ConfigError, "min_pixels=9 is more than max_pixels=8"),
        ("qwen3_vl", {"source": [ROWS[0] | {"image": noise(0, (900, 2))}]}, DataError, "900 by 2 pixels is too narrow"),
        ("qwen3_vl", {"source": [ROWS[0] | {"prompt": "<|image_pad|>"}]}, DataError, "may stand only for one of"),
        ("gemma4", {"max_pixels": 100}, ConfigError, "must allow one of the areas that .* takes: 2,520, 5,040"),
    ],
)
def test_what_a_family_cannot_show_is_refused(family, fields, error, message, tmp_path):
    write_settings(family, tmp_path)
    with pytest.raises(error, match=message):
        VisionSFT(**{"source": ROWS, "processor": str(tmp_path), "batch_size": 1} | fields).load()


def test_a_limit_on_pixels_needs_a_model_that_reads_images():
    with pytest.raises(ConfigError, match="max_pixels needs a model that reads images"):
        trainer.data.SFT(source=[{"prompt": "a", "completion": "b"}], batch_size=1, max_pixels=9).load()


def test_kto_finds_partners_among_rows_that_share_an_image_and_borrows_none_of_their_images(qwen):
    def chat(n):
        turns = [f"{n}<image>", "it", "and<image>", "is"]
        return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]

    rows = [{"messages": chat(n), "images": [IMAGES[0], IMAGES[n % 3]], "label": n % 2} for n in range(4)]
    pipeline = Unpaired(source=rows, processor=qwen, batch_size=4, last_turn_only=False)
    model = types.SimpleNamespace(wanted_keys={"batch.partner_ids"}, step_columns=())
    dataset = pipeline.prepare(pipeline.dataset, [], model)
    assert all(example.values["partner_ids"] >= 0 for example in dataset.examples)
    for batch in each_microbatch(dataset.collator(1)(dataset.numbers).arrays):
        assert (batch["branch_ids"] == 2).any() and not batch["feature_ids"][batch["branch_ids"] == 2].any()


def test_a_tools_result_may_be_any_list(qwen):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"what": "it"}}]}
    chat = [{"role": "user", "content": "it"}, call, {"role": "tool", "content": [{"x": 1}, {"x": 2}]}]
    rows = [{"prompt": chat, "completion": [{"role": "assistant", "content": "is"}], "image": IMAGES[0]}]
    pipeline = VisionSFT(source=rows, processor=qwen, batch_size=1)
    assert '[{"x": 1}, {"x": 2}]' in pipeline.show(pipeline.dataset.examples[0])
