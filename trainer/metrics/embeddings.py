"""Measures of embeddings, by cosine similarity. They keep every example on the host, so they suit evaluators."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from trainer.core.keys import Key
from trainer.core.states import Collected
from trainer.errors import ConfigError
from trainer.losses.contrastive import ANCHOR, POSITIVE, EmbeddedTexts, normalized
from trainer.metrics.base import Metric

_QUERIES_AT_ONCE = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrieval(Metric):
    """How well each distinct anchor finds its positives among all the distinct positives and negatives of a data set.

    It logs `at_K/recall`, `at_K/mrr` and `at_K/ndcg`, as sentence-transformers' `InformationRetrievalEvaluator` defines
    them, and the number of `documents` that were searched.

    Attributes:
        k: The numbers of results to look at.
        embeddings: The vectors `[..., T, D]` of each example's anchor, positive and negatives, in that order.
        text_ids: A hash of each text, `[..., T, 2]`, which is 0 where there is no text.
        mask: Nonzero at real examples, `[...]`.
    """

    k: Sequence[int] = (1, 10)
    embeddings: Key = "preds.embeddings"
    text_ids: Key = "batch.text_ids"
    mask: Key = "batch.example_mask"

    def __post_init__(self) -> None:
        if min(self.k, default=0) < 1:
            raise ConfigError(f"k must list numbers of at least 1, not {list(self.k)}.")

    def get_state(self, embeddings: jax.Array, text_ids: jax.Array, mask: jax.Array) -> Collected:
        return EmbeddedTexts.of(mask, vectors=normalized(embeddings), ids=text_ids)

    def compute(self, state: Collected, examples: Sequence[Any]) -> dict[str, Any]:
        rows = state.rows()
        vectors, ids = rows["vectors"], rows["ids"]
        queries, query_of = _distinct(vectors[:, ANCHOR], ids[:, ANCHOR])
        # Text by text, so that the positives come first, in the order of the examples.
        candidates, candidate_ids = (array[:, POSITIVE:].swapaxes(0, 1) for array in (vectors, ids))
        present = candidate_ids.any(-1)
        documents, document_of = _distinct(candidates[present], candidate_ids[present])
        relevant = collections.defaultdict(set)
        for query, document in zip(query_of, document_of[: len(ids)], strict=True):
            relevant[query].add(document)

        found = enumerate(_nearest(queries, documents, min(max(self.k), len(documents))))
        hits = np.array([[document in relevant[query] for document in results] for query, results in found])
        counts = np.array([len(relevant[query]) for query in range(len(queries))])
        return {f"at_{k}": _ranking_scores(hits[:, :k], counts) for k in self.k} | {"documents": len(documents)}


def _distinct(vectors: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vector of each distinct text, and each text's place among those."""
    _, firsts, places = np.unique(ids, axis=0, return_index=True, return_inverse=True)
    return vectors[firsts], places.ravel()


def _nearest(queries: np.ndarray, documents: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """For each query, the places of the nearest documents, from the best on."""
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        for scores in queries[start : start + _QUERIES_AT_ONCE] @ documents.T:
            best = np.argpartition(-scores, count - 1)[:count]
            yield best[np.argsort(-scores[best])]


def _ranking_scores(hits: np.ndarray, relevant: np.ndarray) -> dict[str, float]:
    """`hits` [queries, k] marks the results that are right, and `relevant` counts each query's right documents."""
    ranks = np.arange(1, hits.shape[1] + 1)
    gains = 1 / np.log2(ranks + 1)
    return {
        "recall": np.mean(hits.sum(1) / relevant),
        "mrr": np.mean((hits / ranks).max(1)),
        "ndcg": np.mean(hits @ gains / ((ranks <= relevant[:, None]) @ gains)),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Similarity(Metric):
    """The `spearman` and `pearson` correlations of the scores of `ScoredPairs` with their texts' cosine similarities.

    Attributes:
        embeddings: The vectors of each example's two texts, `[..., 2, D]`.
        scores: How alike the texts are, on any scale, `[...]`.
        mask: Nonzero at real examples, `[...]`.
    """

    embeddings: Key = "preds.embeddings"
    scores: Key = "batch.scores"
    mask: Key = "batch.example_mask"

    def get_state(self, embeddings: jax.Array, scores: jax.Array, mask: jax.Array) -> Collected:
        return Collected.of(mask, cosines=normalized(embeddings).prod(-2).sum(-1), scores=scores)

    def compute(self, state: Collected, examples: Sequence[Any]) -> dict[str, float]:
        import scipy.stats  # It is slow to import.

        rows = state.rows()
        both = np.array([rows["cosines"], rows["scores"]], np.float64)
        if not np.ptp(both, axis=1).all():  # A constant has no correlation.
            return dict.fromkeys(("spearman", "pearson"), np.nan)
        return {"spearman": scipy.stats.spearmanr(*both).statistic, "pearson": scipy.stats.pearsonr(*both).statistic}
