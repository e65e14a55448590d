import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

import trainer
from trainer import summaries
from trainer.data.tasks.chat_encoder import encode_prompt
from trainer.errors import DataError


def test_a_histogram_merged_from_parts_is_numpys_of_the_whole():
    values = np.random.RandomState(0).randn(2, 500).astype(np.float32)
    values[0, :3] = [np.nan, np.inf, 0]
    summary = summaries.Histogram(values="preds")
    first, second = jax.device_get([jax.jit(summary.get_state)(part) for part in values])
    result, finite = summary.compute(first.merge(second), ()), values[np.isfinite(values)]
    np.testing.assert_array_equal(result.counts, np.histogram(finite, result.edges)[0])
    assert result.counts.sum() == 998
    np.testing.assert_allclose(result.total, finite.sum(), rtol=1e-5)


def test_images_keep_the_first_few_scaled_to_bytes():
    summary = summaries.Images(images="batch", count=3, in_range=(-1, 1))
    first, second = (summary.get_state(np.full((2, 1, 1), value, np.float32)) for value in (-1, 5))
    pixels = summary.compute(first.emptied().merge(first).merge(second), ()).pixels
    assert pixels.tolist() == [[[[0] * 3]], [[[0] * 3]], [[[255] * 3]]]


def test_text_joins_rows_of_any_length_and_skips_masked_ones():
    summary = summaries.Text(ids="batch")
    short = summary.get_state(np.array([list(b"ab"), list(b"cd")]), np.array([[1, 0], [0, 0]]))
    merged = jax.device_get(short).merge(jax.device_get(summary.get_state(np.array([list("né".encode())]))))
    assert summary.compute(merged, ()).texts == ["a", "né"]


def test_answers_among_the_train_summaries_come_from_the_weights_after_the_update(tmp_path):
    answers = summaries.Answers(prompts=["x", "yz"], max_new_tokens=5)
    run = trainer.Trainer(
        workdir=tmp_path,
        model=trainer.models.Decoder(width=16, depth=1, heads=2),
        train_ds=trainer.data.Text(source=[{"text": "xyz" * 5}], batch_size=1, microbatch_tokens=32),
        train_losses={"lm": trainer.losses.CausalLM()},
        train_summaries={"answers": answers},
        optimizer=optax.adam(0.05),
        num_train_steps=2,
        log_summaries_every=1,
        writers=[],
    )
    with pytest.raises(DataError, match=r"train_summaries\.answers: Prompt 1 must have"):
        dataclasses.replace(run, train_summaries={"answers": summaries.Answers(prompts=[""])}).check()

    state, _ = run.train()
    tokenizer = run.train_ds.loaded_tokenizer
    sampler = run.model.sampler(tokenizer, max_new_tokens=5)
    wanted = sampler(state.all_params, [encode_prompt(tokenizer, prompt) for prompt in answers.prompts])
    first, last = map(json.loads, (tmp_path / "texts.jsonl").read_text().splitlines())
    assert (first["step"], last["step"], last["split"]) == (1, 2, "train")
    assert first["texts"] != last["texts"] == [f"x\n→ {wanted[0].text}", f"yz\n→ {wanted[1].text}"]
