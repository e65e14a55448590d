"""The `embed` config against sentence-transformers: the first loss and gradient, the evaluators and the export."""

import collections
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy

from tests.embedding import embed_trainer, first_update, random_rows, with_modules
from tests.tiny_bert import tiny_bert
from tests.tiny_encoders import tiny_encoder
from tests.toy import logged, train_config, write_rows
from trainer.core import trees

torch = pytest.importorskip("torch")
st = pytest.importorskip("sentence_transformers")
losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
evaluation = pytest.importorskip("sentence_transformers.sentence_transformer.evaluation")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = {"prompts": {"query": "Q: ", "document": "d: ", "any": "x "}, "default_prompt_name": "any"}
STS = "trainer.data.FileFormat(names=['genre','file','year','id','score','sentence1','sentence2'])"


def saved_by_them(folder):
    """In the layout of their newest version, which keeps the length in the tokenizer's config."""
    model = st.SentenceTransformer(with_modules(tiny_bert(folder / "old"), pooling={"pooling_mode": "max"}))
    model.save(str(folder), create_model_card=False)
    return str(folder)


CHECKPOINTS = {
    "plain": lambda folder: tiny_bert(folder, "distilbert"),
    "prompts": lambda folder: with_modules(
        tiny_encoder(folder, "roberta"),
        kinds=["Transformer", "Pooling"],
        pooling={"pooling_mode_cls_token": True},
        reading={"do_lower_case": True},
        settings=PROMPTS,
    ),
    "newest": saved_by_them,
    "modernbert": lambda folder: with_modules(tiny_encoder(folder, "modernbert")),
}


def check_first_update(source, rows, tmp_path, *overrides):
    fields = [f"model.pretrained={source}", "model.dropout=0.0", f"train_ds.batch_size={len(rows)}", *overrides]
    fields.append(f"train_ds.path={write_rows(tmp_path / 'rows.jsonl', rows)}")
    loss, grads = first_update(*fields)

    model = st.SentenceTransformer(source).eval()
    prompts = {column: model.prompts["query" if column == "anchor" else "document"] for column in rows[0]}
    features = [model.preprocess([row[column] for row in rows], prompt=prompt) for column, prompt in prompts.items()]
    expected = losses.MultipleNegativesRankingLoss(model)(features, None)
    expected.backward()
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)

    names = embed_trainer(*fields).model.weight_names()
    ours = {
        names.canonical(name): leaf[index]
        for path, leaf in trees.flatten(grads).items()
        for index, name in names.tensors(path, leaf.shape).items()
    }
    theirs = {name: each.grad.numpy() for name, each in model[0].auto_model.named_parameters() if each.grad is not None}
    assert ours.keys() == theirs.keys()
    largest = max(abs(grad).max() for grad in theirs.values())
    for name, grad in theirs.items():
        np.testing.assert_allclose(ours[name], grad, rtol=1e-4, atol=1e-5 * largest, err_msg=name)


@pytest.mark.parametrize("case", ["plain", "prompts", "newest", pytest.param("modernbert", marks=pytest.mark.slow)])
def test_the_first_loss_and_gradient_match(case, tmp_path):
    rows = random_rows(1024 if case == "plain" else 12, longest=30)
    rows[1]["positive"] = rows[0]["positive"]
    check_first_update(CHECKPOINTS[case](tmp_path / "source"), rows, tmp_path, "train_ds.microbatch_tokens=128")


@pytest.mark.slow
def test_the_published_model_starts_at_the_same_loss_and_gradient(hub_model, shared_data, tmp_path):
    lines = (shared_data / "dolly/train.jsonl").read_text().splitlines()[:32]
    rows = [{"anchor": row["instruction"], "positive": row["response"]} for row in map(json.loads, lines)]
    check_first_update(hub_model(MINILM), rows, tmp_path)


def questions_and_paragraphs(path):
    paragraphs = [paragraph for article in json.loads(path.read_text())["data"] for paragraph in article["paragraphs"]]
    return [{"anchor": qa["question"], "positive": each["context"]} for each in paragraphs for qa in each["qas"]]


@pytest.mark.parametrize("name", ["tiny", pytest.param(MINILM, marks=pytest.mark.slow)])
def test_the_evaluators_match_on_the_export(name, hub_model, shared_data, tmp_path):
    source = with_modules(tiny_bert(tmp_path / "source"), reading={"max_seq_length": 96}, settings=PROMPTS)
    rows = questions_and_paragraphs(shared_data / "xquad-en/test.json")[:100]
    rows += [{"anchor": rows[0]["anchor"], "positive": "Another answer.", "negative": "No answer."}]
    path, sts = write_rows(tmp_path / "rows.jsonl", rows), shared_data / "stsb-captions/sts-dev.csv"
    train_config(
        "embed",
        tmp_path / "run",
        *(f"model.pretrained={source if name == 'tiny' else hub_model(name)}", f"eval_ds.path={path}"),
        *("num_train_steps=2", f"evals.similarity.ds=trainer.data.ScoredPairs(path='{sts}', format={STS})"),
    )
    model = st.SentenceTransformer(str(tmp_path / "run/export"))

    relevant = collections.defaultdict(set)
    for row in rows:
        relevant[row["anchor"]].add(row["positive"])
    corpus = {text: text for row in rows for column, text in row.items() if column != "anchor"}
    queries, cuts = {text: text for text in relevant}, {"mrr_at_k": [1, 10], "ndcg_at_k": [1, 10]}
    theirs = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, **cuts)(model)
    (ours,) = logged(tmp_path / "run", "eval")
    for measure in ("recall", "mrr", "ndcg"):
        for k in (1, 10):
            assert ours[f"metrics/retrieval/at_{k}/{measure}"] == pytest.approx(theirs[f"cosine_{measure}@{k}"])

    scores, first, second = zip(*(line.split("\t")[4:7] for line in sts.read_text().splitlines()), strict=True)
    theirs = evaluation.EmbeddingSimilarityEvaluator(first, second, list(map(float, scores)))(model)
    (ours,) = logged(tmp_path / "run", "similarity")
    for measure in ("spearman", "pearson"):
        assert ours[f"metrics/similarity/{measure}"] == pytest.approx(theirs[f"{measure}_cosine"], abs=1e-4)


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("plain", ["model.pooling=cls", "model.normalize=True", "train_ds.max_length=12", "train_ds.query_prompt=q"]),
        ("prompts", ["model.lora_rank=2"]),
        pytest.param("newest", [], marks=pytest.mark.slow),
    ],
)
def test_the_export_gives_the_same_embeddings(case, overrides, tmp_path):
    source = CHECKPOINTS[case](tmp_path / "source")
    fields = [f"model.pretrained={source}", "num_train_steps=2", "schedules.learning_rate=1e-2", "eval_ds=None"]
    run, _ = train_config("embed", tmp_path / "run", *fields, *overrides)
    rows = random_rows(6, ["text", "query", "document"], longest=30)
    predictions, folders = run.predict(rows), [tmp_path / "run/export"]
    if run.model.lora_rank:
        folders.append(adapter := folders[0] / "adapter")
        settings = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": source}
        (adapter / "adapter_config.json").write_text(json.dumps(settings))
    for folder in folders:
        model = st.SentenceTransformer(str(folder))
        ways = {"text": model.encode, "query": model.encode_query, "document": model.encode_document}
        for column, encode in ways.items():
            ours = [each["embedding" if column == "text" else f"{column}_embedding"] for each in predictions]
            np.testing.assert_allclose(ours, encode([row[column] for row in rows]), atol=1e-5)
    stored = (safetensors.numpy.load_file(pathlib.Path(folder, "model.safetensors")) for folder in (source, folders[0]))
    assert next(stored).keys() == next(stored).keys()
