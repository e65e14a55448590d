"""The `embed` config: large batches, what it reads, and what it refuses."""

import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import trainer
from tests.embedding import embed_trainer, first_update, random_rows, with_modules
from tests.on_devices import on_devices
from tests.tiny_bert import WIDTH, tiny_bert
from tests.toy import assert_close, logged, train_config, write_rows
from trainer import __main__ as commands
from trainer.core.microbatches import each_microbatch
from trainer.errors import DataError, ModelError
from trainer.hf.sentence_modules import read_modules
from trainer.train.plan import Plan


@pytest.fixture
def source(tmp_path):
    return with_modules(tiny_bert(tmp_path / "model"))


def fields_for(source, rows, batch_size=None):
    path = write_rows(pathlib.Path(source).parent / "rows.jsonl", rows)
    return [f"model.pretrained={source}", f"train_ds.path={path}", f"train_ds.batch_size={batch_size or len(rows)}"]


def pairs(source, rows, **fields):
    return trainer.data.TextPairs(source=rows, tokenizer=source, checkpoint=source, batch_size=2, **fields)


def test_a_batch_of_1024_in_microbatches_has_the_gradient_of_the_whole_with_the_same_dropout(source):
    fields = [*fields_for(source, random_rows(1024)), "train_ds.microbatch_tokens=64", "model.dropout=0.2"]
    plan = Plan.fitting(embed_trainer("eval_ds=None", "train_ds.shuffle=False", *fields))
    state, microbatches = plan.init_state(), list(each_microbatch(plan.first_batches(1)[0].arrays))
    assert len(microbatches) > 300

    def whole(params):
        def embed(microbatch, number):
            context = plan.trainstep.forward(state.replace(params=params), microbatch, train=True, microbatch=number)
            return context.preds["embeddings"]

        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *microbatches)
        vectors = jax.vmap(embed)(stacked, jnp.arange(len(microbatches)))[stacked["example_mask"]]
        scores = 20 * vectors[:, 0] @ jnp.concatenate([vectors[:, 1], vectors[:, 2]]).T
        return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(1024)).mean()

    assert_close(first_update(*fields), jax.jit(jax.value_and_grad(whole))(state.params), rtol=1e-4)


@pytest.mark.parametrize("mesh", ["sharding.dp=2", pytest.param("sharding.fsdp=2", marks=pytest.mark.slow)])
def test_the_negatives_come_from_all_devices(mesh, source):
    fields = [*fields_for(source, random_rows(1024)), "train_ds.microbatch_tokens=64"]
    split = on_devices(2, first_update, *fields, mesh, "sharding.min_size_to_shard=1")
    assert_close(split, first_update(*fields), rtol=1e-4)


def test_a_larger_batch_needs_memory_for_little_more_than_its_embeddings(source):
    def scratch_bytes(batch_size):
        fields = fields_for(source, random_rows(64, longest=20), batch_size)
        plan = Plan.fitting(embed_trainer(*fields, "eval_ds=None", "train_ds.microbatch_tokens=64"))
        return plan.compile().memory_analysis().temp_size_in_bytes

    # Each example has 3 vectors, and 2 scores for each of 512 anchors. A few copies of those exist at once.
    per_example = (scratch_bytes(4096) - scratch_bytes(2048)) / 2048
    assert per_example < 4 * 4 * (3 * WIDTH + 2 * 512)


def test_duplicates_count_as_negatives_unless_they_are_skipped():
    # The rows are (a, x), (b, x) and (a, y). All vectors are equal, so a loss is the log of its number of candidates.
    ids = np.array([[1, 8], [2, 8], [1, 9]])[..., None].repeat(2, -1)
    losses = [trainer.losses.InBatchNegatives(skip_duplicates=skip) for skip in (False, True)]
    values = [loss.get_state(np.ones((3, 2, 4)), ids).compute() for loss in losses]
    assert_close(values, [np.log(3), np.log([1, 2, 2]).mean()])


def test_retrieval_searches_each_distinct_text_once_and_counts_all_of_an_anchors_positives():
    # On a circle: the anchor at 0° has the positives at 20° and 90°, and that at 80° has the one at 20°.
    degrees = np.array([[0, 20, 10], [0, 90, 0], [80, 20, 0]])
    ids = np.array([[1, 3, 5], [1, 4, 0], [2, 3, 0]])[..., None].repeat(2, -1)
    vectors = np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], -1)
    metric = trainer.metrics.Retrieval(k=[2])
    values = metric.compute(metric.get_state(vectors, ids, np.ones(3)), ())
    second = 1 / np.log2(3)  # Both find their first positive in second place.
    ndcg = (second / (1 + second) + second) / 2
    assert_close(values, {"at_2": {"recall": 0.75, "mrr": 0.5, "ndcg": ndcg}, "documents": 3})


def test_rows_may_have_any_number_of_negatives(source):
    extras = [{}, {"negative": ""}, {"negative": ["c", "d"]}, {"negative_1": "c", "negative_2": None}]
    rows = [{"query": "a", "document": "b", **extra} for extra in extras]
    pipeline = pairs(source, rows)
    assert [example.values["text_ids"].any(-1).sum() for example in pipeline.dataset.examples] == [2, 2, 4, 3]
    assert pipeline.show(pipeline.dataset.examples[3]) == "⟦[CLS] a [SEP]⟧\n⟦[CLS] b [SEP]⟧\n⟦[CLS] c [SEP]⟧"
    assert "1 have more negatives than the 1 that are used" in "".join(
        pairs(source, rows, max_negatives=1).dataset.notes
    )

    as_a_pair, with_room = (
        first_update(*fields_for(source, rows[:2] * 2), f"train_ds.max_negatives={n}") for n in (0, 2)
    )
    assert_close([as_a_pair[0], with_room[0]], [np.log(4)] * 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"anchor": " ", "positive": "b"}, "'anchor' is empty"),
        ({"anchor": "a", "answer": "b"}, "no column 'positive'"),
        ({"anchor": "a", "positive": "b", "negative": [{"text": "c"}]}, "'negative' should be text"),
    ],
)
def test_a_bad_row_is_named(row, message, source):
    with pytest.raises(DataError, match=rf"source\[0\].*{message}"):
        _ = pairs(source, [row]).dataset


@pytest.mark.parametrize("seed", range(4))
def test_no_text_is_on_both_sides_of_a_split_unless_it_is_a_class(seed, source):
    random = np.random.default_rng(seed)
    rows = [{"anchor": f"t{a}", "positive": f"t{b}"} for a, b in random.integers(400, size=(120, 2))]
    rows += [{"anchor": f"u{n}", "positive": "class"} for n in range(60)]
    sides = trainer.data.HeldOut(share=0.2).take_from(pairs(source, rows, seed=seed).dataset)
    trained, held = ({text for number in side.numbers for text in rows[number].values()} for side in sides)
    assert trained & held == {"class"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"kinds": ["Transformer", "Pooling", "Dense"]}, "Transformer, Pooling, Dense, which is not implemented"),
        ({"pooling": {"pooling_mode": "lasttoken"}}, "pools by lasttoken"),
        ({"pooling": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}}, "pools by cls and max"),
        ({"pooling": {"include_prompt": False}}, "include_prompt=False"),
        ({"reading": {"query_length": 8}}, "query_length=8"),
        ({"settings": {"truncate_dim": 8}}, "truncate_dim=8"),
    ],
)
def test_what_is_not_implemented_is_refused(files, message, source):
    with pytest.raises(ModelError, match=message):
        embed_trainer(f"model.pretrained={with_modules(source, **files)}").init_state()


@pytest.mark.end_to_end
def test_a_streamed_run_predicts_and_exports_without_its_base_model(source, tmp_path):
    with_modules(source, pooling={"pooling_mode": "cls"})
    fields = [*fields_for(source, random_rows(20), 4), "train_ds.streaming=True", "num_train_steps=2"]
    run, _ = train_config("embed", tmp_path / "run", *fields, "train_ds.query_prompt='q: '")
    assert logged(tmp_path / "run", "eval")[-1]["metrics/retrieval/documents"] == 4

    plain, prompted, both = run.predict(["a b", "q: a b", {"anchor": "a b", "positive": "a b"}])
    assert_close(both, {"anchor_embedding": prompted["embedding"], "positive_embedding": plain["embedding"]})
    assert_close(np.linalg.norm(plain["embedding"]), 1)

    shutil.rmtree(source)
    assert commands.main(["export", str(tmp_path / "run"), str(tmp_path / "later")]) == 0
    later = read_modules(str(tmp_path / "later"))
    assert (later.pooling, later.normalize, later.max_length, later.prompt("query")) == ("cls", True, 24, "q: ")


@pytest.mark.end_to_end
def test_a_model_predicts_and_scores_pairs_without_a_run(source, tmp_path):
    (tmp_path / "texts.txt").write_text("a b\nx y z\nin a box\n")
    assert commands.main(["predict", source, str(tmp_path / "texts.txt"), f"--output={tmp_path / 'out.jsonl'}"]) == 0
    first, *others = (json.loads(line)["embedding"] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    scores = {"a b": 1.0, "x y z": np.dot(first, others[0]), "in a box": np.dot(first, others[1])}
    path = write_rows(
        tmp_path / "sts.jsonl", [{"sentence1": "a b", "sentence2": t, "score": s} for t, s in scores.items()]
    )
    scored = f"--cfg.evals.similarity.ds=trainer.data.ScoredPairs(path={path!r})"
    assert commands.main(["eval", source, scored, f"--output={tmp_path / 'scores.json'}"]) == 0
    assert_close(json.loads((tmp_path / "scores.json").read_text())["similarity"]["metrics/similarity/pearson"], 1)
