"""What each pipeline predicts. `tests/parity/test_predictions.py` compares the numbers with those of transformers."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.tiny_bert import tiny_bert
from tests.toy import Linear, make_trainer, write_rows
from trainer.data.inputs import predictions
from trainer.data.sharing import Sharing
from trainer.errors import ConfigError


class Scripted:
    """Stands in for a trained model, with outputs that can be worked out by hand."""

    sharing = Sharing()
    input_keys, shards = (), 2

    def __init__(self, preds=None, wanted_keys=()):
        self._preds, self.wanted_keys = preds, wanted_keys

    def apply(self, microbatch, key="preds"):
        return trainer.core.keys.lookup({"preds": self._preds(microbatch)}, key)


def predict(pipeline, model, inputs):
    pipeline = dataclasses.replace(pipeline, **pipeline.learned_fields(), source=None)
    return list(predictions(pipeline, pipeline.predictor(model), inputs, None))


def in_slots(microbatch):
    """[rows, slots, width]: which tokens are each example's."""
    return microbatch["segment_ids"][:, None] == np.arange(1, microbatch["example_mask"].shape[1] + 1)[:, None]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return {"tokenizer": tiny_bert(tmp_path_factory.mktemp("bert")), "batch_size": 2, "max_length": 16}


@pytest.mark.parametrize(
    ("targets", "fields", "wanted"),
    [
        ([{"labels": ["a"]}, {"labels": ["b"]}], {}, {"labels": ["a"], "scores": {"a": 0.75, "b": 0.25}}),
        ([{"score": 0.5}], {}, {"score": np.log(3)}),
        ([{"v": 1, "d": 2}], {"score_columns": ["v", "d"]}, {"scores": {"v": np.log(3), "d": -np.log(3)}}),
    ],
)
def test_several_labels_and_regression(bert, targets, fields, wanted):
    pipeline = trainer.data.Classification(source=[{"text": "a"} | row for row in targets], **bert, **fields)
    signs = [1, -1][: len(pipeline.label_names)]
    model = Scripted(lambda batch: {"logits": np.log(np.maximum(in_slots(batch).sum(-1), 1))[..., None] * signs})
    (found,) = predict(pipeline, model, ["a"])  # With [CLS] and [SEP], that is three tokens.
    assert found == {name: value if name == "labels" else pytest.approx(value) for name, value in wanted.items()}


def test_tagging_gives_every_word_a_tag_however_long_the_sentence(bert):
    pipeline = trainer.data.Tagging(source=[{"tokens": ["a", "b", "c"], "tags": ["B-X", "I-X", "O"]}], **bert)
    b, i = pipeline.framing.pieces("b i")
    model = Scripted(
        lambda x: {"logits": np.stack([x["input_ids"] == b, x["input_ids"] == i, x["positions"] * 0 + 0.5], -1)}
    )
    long, empty, text = predict(pipeline, model, [{"tokens": ["oh", "bob", "ivy"] * 5}, {"tokens": []}, "Bo Ib, o'b."])
    assert long["tags"] == ["O", "B-X", "I-X"] * 5 and "split" in long["notes"][0]
    assert empty == {"tokens": [], "tags": [], "entities": []}
    assert text["tokens"] == ["Bo", "Ib", ",", "o'b", "."]
    assert text["entities"] == [{"type": "X", "text": "Bo Ib", "start": 0, "end": 2}]


def test_an_answer_is_found_in_any_window_but_not_in_the_question(bert):
    pipeline = trainer.data.Questions(source=[], overlap=4, **bert)

    def logits(batch, letter):
        own = np.zeros(in_slots(batch).shape)
        for row, slot in np.argwhere(batch["example_mask"]):
            ids = batch["input_ids"][row, in_slots(batch)[row, slot]]
            own[row, slot, : len(ids)] = 20 * (ids == pipeline.framing.pieces(letter)[0]) + (np.arange(len(ids)) == 0)
        return own

    model = Scripted(lambda batch: {"start_logits": logits(batch, "x"), "end_logits": logits(batch, "y")})
    context = "a " * 30 + "X or  Y" + " a" * 30
    found, none = predict(pipeline, model, [{"question": "q", "context": context}, {"question": "x y", "context": "a"}])
    assert found["answer"] == "X or  Y" == context[found["start"] : found["end"]]
    assert found["score"] == pytest.approx(1) and found["has_answer"] and not none["has_answer"]


def test_a_reward_model_scores_a_pair_or_one_completion():
    pipeline = trainer.data.Preference(source=[], batch_size=2, max_length=8, truncation_mode="drop")

    def lengths(batch):
        return {
            "rewards": np.stack([(in_slots(batch) & (batch["branch_ids"] == n)[:, None]).sum(-1) for n in (1, 2)], -1)
        }

    rows = [{"prompt": "a", "chosen": "bb", "rejected": "ccc"}, {"prompt": "a" * 20, "completion": "bb"}]
    pair, single = predict(pipeline, Scripted(lengths, {"preds.rewards"}), rows)
    assert pair == {"chosen_reward": 3, "rejected_reward": 4}  # Each ends with EOS.
    assert single == {"reward": 3, "notes": ["lost the start of the prompt to fit max_length=8"]}


def test_images_are_named_and_get_only_the_fixed_transforms(tmp_path):
    def inverted(record):
        return {"image": 255 - record["image"], "labels": record["labels"]}

    source = [{"image": np.zeros((4, 4), np.uint8), "label": name} for name in ("dark", "light")]
    transforms = [inverted, lambda record, rng: record | {"image": record["image"] * 0}]
    pipeline = trainer.data.ImageClassification(source=source, image_size=4, transforms=transforms, batch_size=2)
    model = Scripted(lambda batch: {"logits": (batch["image"].mean((1, 2, 3))[:, None] - 128) * [1, -1]})
    for name, shade in {"a": 250, "b": 5, "c": 200}.items():
        Image.new("L", (6, 6), shade).save(tmp_path / f"{name}.png")
    found = {row["image"][-5:]: row["label"] for row in predict(pipeline, model, tmp_path)}
    assert found == {"a.png": "light", "b.png": "dark", "c.png": "light"}
    assert predict(pipeline, model, [Image.new("L", (4, 4))])[0]["label"] == "dark"


@pytest.mark.end_to_end
def test_a_language_model_answers_as_it_was_asked_in_training(tiny_model, tmp_path):
    chat = [{"role": "user", "content": "it is"}, {"role": "assistant", "content": "blue"}]
    fields = [
        f"model.pretrained={tiny_model}",
        f"train_ds.path={write_rows(tmp_path / 'a.jsonl', [{'messages': chat}])}",
    ]
    run = trainer.config.build(trainer.config.override(trainer.config.load("sft"), [*fields, "num_train_steps=1"]))
    found = run.predict(["it is", {"messages": chat[:1]}, {"messages": chat}, "and"], step=0, max_new_tokens=4)
    tokenizer = run.train_ds.loaded_tokenizer
    ids = tokenizer.hf.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    params = run.trainstep.init(run.train_ds.element_spec, skip_optimizer=True).all_params
    (wanted,) = run.model.sampler(tokenizer, max_new_tokens=4)(params, [ids] * 4)[:1]
    assert found[:3] == [{"text": wanted.text, "ended": wanted.ended}] * 3 and wanted.text


def test_what_cannot_predict_says_so(bert, capsys):
    class Shouting(trainer.data.Classification):
        def encode(self, record, tally):
            return super().encode(record, tally)

    with pytest.raises(ConfigError, match="only with a language model, and the model is a Linear"):
        make_trainer(model=Linear(), train_ds=trainer.data.SFT(source=[], batch_size=1)).predict([], step=0)
    with pytest.raises(ConfigError, match="no `read_prediction`"):
        predict(trainer.data.TokenPipeline(source=[], batch_size=1), Scripted(), [])
    assert predict(Shouting(source=[], labels=["a", "b"], **bert), Scripted(), []) == []
    assert "Shouting.encode may not apply" in capsys.readouterr().out
