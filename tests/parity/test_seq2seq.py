"""Fine-tuning and sampling an encoder-decoder, against transformers' T5."""

import numpy as np
import pytest

from tests.tiny_t5 import tiny_t5
from tests.toy import logged, train_config, write_rows

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROWS = [
    {
        "prompt": "translate English to German: " + "The house is small. " * n + "It is blue.",
        "completion": "Es ist blau." + " Ja." * (n % 3),
    }
    for n in range(6)
]
PROMPTS = [row["prompt"] for row in ROWS] + ["", "summarize: " + "It rained all day, so we stayed in and read. " * 6]
NEW_TOKENS = 40  # More than one block of the cache, and more than the tiny models' greatest bucket.
PUBLISHED = ("google/flan-t5-small", "google-t5/t5-small")


def load(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def loss_of(model, tokenizer):
    """As `Seq2SeqTrainer` computes it, without dropout."""
    examples = [tokenizer(row["prompt"], text_target=row["completion"]) for row in ROWS]
    return model(**transformers.DataCollatorForSeq2Seq(tokenizer)(examples)).loss


def answers_of(model, tokenizer):
    def answer(prompt):
        return model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=NEW_TOKENS)[0, 1:].tolist()

    return list(map(answer, PROMPTS))


@pytest.mark.parametrize(
    ("kind", "lora_rank"),
    [("original", None), ("flan", 2), *(pytest.param(name, None, marks=pytest.mark.slow) for name in PUBLISHED)],
)
def test_the_loss_the_gradient_and_the_greedy_answers_match(kind, lora_rank, hub_model, tmp_path):
    source = hub_model(kind) if kind in PUBLISHED else tiny_t5(tmp_path / "source", flan=kind == "flan")
    rows, folder = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    fields = [f"model.pretrained={source}", f"model.lora_rank={lora_rank}", "num_train_steps=1"]
    fields += [f"train_ds.path={rows}", f"eval_ds.path={rows}", "train_ds.batch_size=6"]
    # After one step of SGD, the change in the weights is the gradient.
    rate = 0.01 if kind in PUBLISHED else 1.0
    fields += ["train_ds.microbatch_tokens=160", "schedules={}", f"optimizer=optax.sgd({rate})"]
    run, state = train_config("seq2seq", folder, *fields)

    exported = folder / "export"
    if kind in PUBLISHED:  # The values of t5-small are really bfloat16, so by default its export is rounded to that.
        run.model.export(state.all_params, exported := tmp_path / "float32", dtype="float32")
    (before, tokenizer), (after, exported_tokenizer) = load(source), load(exported)
    (loss := loss_of(before, tokenizer)).backward()
    np.testing.assert_allclose(logged(folder)[0]["losses/total"], loss.item(), rtol=1e-5)
    trained = loss_of(after, exported_tokenizer).item()
    np.testing.assert_allclose(logged(folder, "eval")[0]["losses/total"], trained, rtol=1e-4)
    assert abs(trained - loss.item()) > 1e-2
    if lora_rank is None:
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
            rounding = np.finfo(np.float32).eps * old.abs().max().item() / rate
            atol = 1e-3 * old.grad.abs().max().item() + rounding
            np.testing.assert_allclose((old - new).detach() / rate, old.grad, atol=atol, err_msg=name)

    sampler = run.model.sampler(run.train_ds.loaded_tokenizer, max_new_tokens=NEW_TOKENS, batch_size=3)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    assert [each.ids for each in sampler(run.init_state().all_params, prompts)] == answers_of(before, tokenizer)
    theirs = answers_of(after, exported_tokenizer)
    assert [each.ids for each in sampler(state.all_params, prompts)] == theirs
    assert len(set(map(tuple, theirs))) > 1
    predictions = run.predict(PROMPTS, max_new_tokens=NEW_TOKENS)
    known = [[token for token in ids if token < len(tokenizer)] for ids in theirs]
    texts = tokenizer.batch_decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert [each["text"] for each in predictions] == texts
