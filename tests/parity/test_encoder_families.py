"""RoBERTa, XLM-R and ModernBERT under each head: our packed rows against transformers, one sequence at a time."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tiny import name_base
from tests.tiny_encoders import FAMILIES, tiny_encoder
from tests.toy import write_rows
from trainer import config
from trainer.core import trees
from trainer.core.microbatches import each_microbatch
from trainer.data import Classification, Questions, Tagging

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tests.parity.test_encoder import AUTO, load  # noqa: E402

TEXTS = ["Paris is in France", "no", "a <pad> is skipped"]
LABELS = {"id2label": {0: "B-X", 1: "I-X", 2: "O"}}
ROWS = {
    "classify": [{"text": t, "text_pair": "is it", "label": LABELS["id2label"][n]} for n, t in enumerate(TEXTS)],
    "tag": [{"tokens": t.split(), "tags": ["B-X", "I-X", "O", "O"][: len(t.split())]} for t in TEXTS],
    "qa": [{"question": "what", "context": t, "answer": t.split()[-1]} for t in TEXTS],
}
PUBLISHED = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
OTHER_MODERNBERT = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True) | {
    "classifier_pooling": "cls",
    "classifier_activation": "silu",
    "global_attn_every_n_layers": 2,
}


def cases(*in_ci):
    pairs = [(family, task) for family in FAMILIES for task in AUTO]
    return [pytest.param(*pair, marks=[] if pair in in_ci else pytest.mark.slow) for pair in pairs]


class Packed:
    """A task's model, with all of the rows in one packed row."""

    def __init__(self, task, source, folder, *overrides, rows=None, width=128):
        path = write_rows(folder / "rows.jsonl", rows or ROWS[task])
        fields = [f"model.pretrained={source}", f"train_ds.path={path}", "eval_ds=None", "train_ds.batch_size=3"]
        fields += [f"train_ds.max_length={width}", f"train_ds.microbatch_tokens={width}", *overrides]
        run = config.build(config.override(config.load(task), fields))
        dataset = run.datasets.train
        self.task, self.model, self.examples = task, run.model, dataset.examples
        (self.batch,) = each_microbatch(dataset.collator(1)(dataset.numbers).arrays)
        self.params = run.trainstep.init(self.batch, skip_optimizer=True).all_params
        self.slots = [tuple(slot) for slot in np.argwhere(self.batch["example_mask"])]
        assert len(self.slots) == 3 and self.batch["segment_ids"].max() > 1

    def ours(self, params):
        """The logits of all examples, in one vector."""
        preds, parts = self.model.apply({"params": params}, self.batch), []
        for row, slot in self.slots:
            own = np.flatnonzero(self.batch["segment_ids"][row] == slot + 1)
            place = {"classify": (row, slot), "tag": (row, own), "qa": (row, slot, slice(len(own)))}[self.task]
            parts += [logits[place].ravel() for _, logits in sorted(preds.items())]
        return jnp.concatenate(parts)

    def theirs(self, model):
        parts = []
        for slot in self.slots:
            ids = self.examples[int(self.batch["example_ids"][slot])].tokens["input_ids"]
            parts += [logits.ravel() for _, logits in sorted(model(input_ids=torch.tensor(ids[None])).items())]
        return torch.cat(parts)


def compare_logits_gradients_and_export(family, task, folder, **changes):
    source = tiny_encoder(folder / "source", family, **changes)
    settings = transformers.AutoConfig.from_pretrained(source, **({} if task == "qa" else LABELS))
    theirs = getattr(transformers, f"AutoModelFor{AUTO[task]}").from_config(settings).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in theirs.named_parameters():
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.3)
    theirs.save_pretrained(source)
    packed = Packed(task, source, folder)

    def loss(params):
        logits = packed.ours(params)
        return jnp.sin(logits).mean(), logits

    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(packed.params)
    expected = packed.theirs(theirs)
    expected.sin().mean().backward()
    np.testing.assert_allclose(logits, expected.detach(), atol=2e-5)
    names, their_grads = packed.model.weight_names(), {name: x.grad for name, x in theirs.named_parameters()}
    for path, grad in trees.flatten(jax.device_get(grads)).items():
        for index, name in names.tensors(path, grad.shape).items():
            np.testing.assert_allclose(grad[index], their_grads.pop(name), rtol=1e-4, atol=1e-5, err_msg=name)
    assert not their_grads

    packed.model.export(packed.params, folder / "export")
    exported = load(task, folder / "export")
    assert exported.config.architectures == [type(theirs).__name__]
    np.testing.assert_allclose(logits, packed.theirs(exported).detach(), atol=2e-5)


@pytest.mark.parametrize(("family", "task"), cases(("roberta", "classify"), ("modernbert", "classify")))
def test_logits_gradients_and_export(family, task, tmp_path):
    compare_logits_gradients_and_export(family, task, tmp_path)


@pytest.mark.slow
def test_modernbert_with_biases_and_other_settings(tmp_path):
    compare_logits_gradients_and_export("modernbert", "classify", tmp_path, **OTHER_MODERNBERT)


@pytest.mark.parametrize(("family", "task"), cases(("xlm-roberta", "classify"), ("modernbert", "qa")))
def test_an_adapter_with_a_new_head_loads_in_peft_and_here(family, task, tmp_path):
    source, random = tiny_encoder(tmp_path / "source", family), np.random.default_rng(0)
    packed = Packed(task, source, tmp_path, "model.lora_rank=2")
    trained = {
        path: leaf if packed.model.is_frozen(path) else jnp.asarray(random.normal(0, 0.2, leaf.shape), leaf.dtype)
        for path, leaf in trees.flatten(packed.params).items()
    }
    packed.model.export(params := trees.unflatten(trained), tmp_path / "export")
    assert packed.model.check_export(params, tmp_path / "export") == 0
    base = getattr(transformers, f"AutoModelFor{AUTO[task]}").from_pretrained(
        source, **({} if task == "qa" else LABELS)
    )
    logits = jax.jit(packed.ours)(params)
    for theirs in (peft.PeftModel.from_pretrained(base, tmp_path / "export/adapter"), load(task, tmp_path / "export")):
        np.testing.assert_allclose(logits, packed.theirs(theirs).detach(), atol=2e-5)
    continued = trees.flatten(Packed(task, name_base(tmp_path / "export/adapter", source), tmp_path).params)
    jax.tree.map(np.testing.assert_array_equal, continued, trained)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_checkpoint(name, hub_model, tmp_path):
    longer_than_a_window = {**ROWS["classify"][0], "text": " ".join(f"Room {n} is free." for n in range(20))}
    packed = Packed(
        "classify", hub_model(name), tmp_path, rows=[longer_than_a_window, *ROWS["classify"][1:]], width=160
    )
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name, **LABELS)
    names, logits = packed.model.weight_names(), jax.jit(packed.ours)(packed.params)
    head = {names.first_name(path): leaf for path, leaf in trees.flatten(packed.params).items()}
    new = {name: torch.tensor(np.array(leaf)) for name, leaf in head.items() if name.startswith("classifier")}
    theirs.load_state_dict(new, strict=False)
    packed.model.export(packed.params, tmp_path / "export")
    with torch.no_grad():
        for model in (theirs, load("classify", tmp_path / "export")):
            np.testing.assert_allclose(logits, packed.theirs(model), atol=1e-5)


@pytest.fixture(params=[*FAMILIES, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)], scope="module")
def tokenizer(request, hub_model, tmp_path_factory):
    name = request.param
    source = hub_model(name) if name in PUBLISHED else tiny_encoder(tmp_path_factory.mktemp("encoder"), name)
    return transformers.AutoTokenizer.from_pretrained(source)


def test_pairs_are_joined_and_cut_as_the_tokenizer_does(tokenizer, shared_data):
    lines = (shared_data / "stsb-captions/sts-dev.csv").read_text().splitlines()[:60]
    pairs = [line.split("\t")[5:] for line in lines]
    rows = [{"text": first, "text_pair": second, "score": 1} for first, second in [*pairs, ("a b c " * 200, "d")]]
    dataset = Classification(source=rows, tokenizer=tokenizer.name_or_path, batch_size=1, max_length=200).dataset
    for row, example in zip(rows, dataset.examples, strict=True):
        expected = tokenizer(row["text"], row["text_pair"], truncation=True, max_length=200).input_ids
        assert example.tokens["input_ids"].tolist() == expected


def test_the_exported_tokenizer_splits_words_as_tagging_did(tokenizer, shared_data, tmp_path):
    sentences = (shared_data / "wnut17/emerging.dev.conll").read_text().split("\n\n")[:60]
    lists = [[line.split("\t")[0] for line in sentence.splitlines()] for sentence in sentences]
    rows = [{"tokens": words, "tags": ["O"] * len(words)} for words in lists]
    pipeline = Tagging(source=rows, labels=["O", "X"], tokenizer=tokenizer.name_or_path, batch_size=1)
    pipeline.export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for words, example in zip(lists, pipeline.dataset.examples, strict=True):
        expected = exported(words, is_split_into_words=True)
        assert example.tokens["input_ids"].tolist() == expected.input_ids == exported(" ".join(words)).input_ids
        firsts = [expected.word_ids().index(number) for number in range(len(words))]
        assert np.flatnonzero(example.tokens["labels"] >= 0).tolist() == firsts


def test_an_answers_tokens_are_those_that_the_tokenizer_finds(tokenizer, shared_data):
    fields = {"tokenizer": tokenizer.name_or_path, "batch_size": 1, "max_length": 4096}
    pipeline = Questions(path=str(shared_data / "xquad-en/test.json"), **fields)
    paragraphs = (
        each
        for article in json.loads((shared_data / "xquad-en/test.json").read_text())["data"]
        for each in article["paragraphs"]
    )
    questions = [(each["context"], question) for each in paragraphs for question in each["qas"]]
    for (context, question), example in zip(questions, pipeline.dataset.examples, strict=True):
        expected, answer = tokenizer(question["question"], context), question["answers"][0]
        first, last = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
        start, end = (int(example.values[f"{side}_positions"]) for side in ("start", "end"))
        assert example.tokens["input_ids"].tolist() == expected.input_ids
        assert start == expected.char_to_token(first, sequence_index=1)
        assert end == max(n for n, (a, b) in enumerate(expected.encodings[0].offsets) if a <= last < b)
        offsets = example.info["offsets"][np.array([start, end]) - example.values["context_span"][0]]
        predicted = example.info["text"][offsets[0, 0] : offsets[1, 1]]
        assert answer["text"] in predicted and predicted == predicted.strip()
