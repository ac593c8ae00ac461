"""Near-duplicate detection: pairs of images that show the same lesion, their clusters, and the rows of pairs.csv."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import TypedDict

import numpy as np

from dermprep.model.auditing.fingerprints import READ_BATCH_SIZE, FingerprintReader
from dermprep.model.data.leakage import find_duplicate_links, identify_images
from dermprep.model.data.samples import Sample
from dermprep.pipeline.datasets.names import is_melanoma, is_unknown_label, normalize_label
from dermprep.pipeline.grouping import find_connected_components

MAX_COMPLETE_CLUSTER_SIZE = 10  # images; a larger cluster keeps only the pairs that are needed to connect it
COMPONENT_COUNT = 128
WHITENING_EXPONENT = 0.6  # 0 keeps the variances of the principal components, and 1 equalizes them
# With this many images the exponent is halved, because whitening a small sample puts each image far from all others.
HALF_WHITENING_IMAGE_COUNT = 25
COVARIANCE_SHRINKAGE = 0.1  # the fraction of the mean variance that is added in every direction
MAX_FIT_IMAGE_COUNT = 6000
NEIGHBOR_COUNT = 12
SKIPPED_NEIGHBOR_COUNT = 4  # the nearest may be copies, so they do not count toward an image's local density
DENSITY_RANGE = (0.37, 0.65)  # limits, for a store with few images and for an image with many copies
MAX_EXACT_SEARCH_COUNT = 20_000  # images
QUERY_BATCH_SIZE = 250  # an exact search holds all distances of a call, which for 10,000 queries would take 2 GB

_LABEL_SYNONYMS = {
    "nv": "nevus",
    "nev": "nevus",
    "naevus": "nevus",
    "bkl": "seborrheic keratosis",
    "sek": "seborrheic keratosis",
    "sk": "seborrheic keratosis",
    "bcc": "basal cell carcinoma",
    "scc": "squamous cell carcinoma",
}

IndexPair = tuple[int, int]  # into the audit's samples, the lower first


class Pair(TypedDict):
    """A row of ``pairs.csv``. The `score` is 1 for an exact or perceptual-hash duplicate."""

    a: str
    b: str
    score: float
    crosses_splits: bool
    crosses_stores: bool
    labels_differ: bool
    grouped: bool  # the two are known to be of one patient or lesion
    split_a: str
    split_b: str
    label_a: str
    label_b: str
    store_a: str
    store_b: str
    cluster: int  # equal for the pairs that are connected through their images
    cluster_size: int  # images


def find_duplicate_pairs(samples: Sequence[Sample], indices: Sequence[int]) -> set[IndexPair]:
    """Return pairs that connect the duplicates among the samples at `indices`, by file, pixels or perceptual hash.

    Each store is also searched alone, so that its duplicates are connected without any pair across stores.
    """
    pairs: set[IndexPair] = set()
    for subset in {tuple(indices), *map(tuple, group_by_store(samples, indices))}:
        for link in find_duplicate_links(identify_images(samples[index] for index in subset)):
            pairs.update(pairwise(sorted({subset[member] for member in link})))
    return pairs


def group_by_store(samples: Sequence[Sample], indices: Sequence[int]) -> list[list[int]]:
    """Partition `indices` by the store of their sample."""
    indices_by_store = defaultdict(list)
    for index in indices:
        indices_by_store[samples[index].store].append(index)
    return list(indices_by_store.values())


def project_fingerprints(read_fingerprints: FingerprintReader, count: int) -> np.ndarray:
    """Return the (count, components) unit vectors in which images of one lesion have a high cosine similarity."""
    sample = read_fingerprints(np.unique(np.linspace(0, count - 1, min(count, MAX_FIT_IMAGE_COUNT)).astype(int)))
    mean = sample.mean(axis=0)
    std = np.maximum(sample.std(axis=0), 1e-6)
    projection = _fit_projection(*np.hsplit((sample - mean) / std, 2))
    vectors = np.empty((count, projection.shape[1]), np.float32)
    for start in range(0, count, READ_BATCH_SIZE):
        indices = np.arange(start, min(start + READ_BATCH_SIZE, count))
        whole, center = np.hsplit((read_fingerprints(indices) - mean) / std, 2)
        projected = (whole + center) @ projection
        vectors[indices] = projected / np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), 1e-12)
    return vectors


def score_neighbor_pairs(vectors: np.ndarray, min_score: float, thread_count: int) -> dict[IndexPair, float]:
    """Return the score of each pair of neighboring `vectors` that reaches `min_score`.

    The score is the cosine similarity minus the mean of the two local densities, because common nevi all resemble one
    another. An image's local density is its mean similarity to its nearest neighbors.
    """
    if len(vectors) < 2:
        return {}
    neighbors, similarities = _find_nearest_neighbors(vectors, thread_count)
    similarity_sums = similarities[:, SKIPPED_NEIGHBOR_COUNT:].sum(axis=1)
    densities = (similarity_sums / (NEIGHBOR_COUNT - SKIPPED_NEIGHBOR_COUNT)).clip(*DENSITY_RANGE)
    scores = similarities - (densities[:, None] + densities[neighbors]) / 2
    rows, ranks = np.nonzero((scores >= min_score) & (neighbors != np.arange(len(neighbors))[:, None]))
    pairs = np.sort(np.column_stack([rows, neighbors[rows, ranks]]), axis=1).tolist()
    return {(a, b): score for (a, b), score in zip(pairs, scores[rows, ranks].tolist(), strict=True)}


def find_clusters(pairs: Collection[IndexPair]) -> list[list[int]]:
    """Return the connected components of `pairs`, in the order in which their indices first occur."""
    return find_connected_components((index for pair in pairs for index in pair), pairs)


def select_representatives(samples: Sequence[Sample], duplicate_pairs: Collection[IndexPair]) -> np.ndarray:
    """Return a boolean mask over `samples` that selects one image of each set of duplicates in each store."""
    is_selected = np.ones(len(samples), bool)
    for cluster in find_clusters([(a, b) for a, b in duplicate_pairs if samples[a].store is samples[b].store]):
        is_selected[sorted(cluster)[1:]] = False
    return is_selected


def drop_redundant_pairs(samples: Sequence[Sample], scores: Mapping[IndexPair, float]) -> dict[IndexPair, float]:
    """Reduce each cluster above `MAX_COMPLETE_CLUSTER_SIZE` to the spanning tree with the highest `scores`.

    Pairs within a store are preferred, because ``prep build --pairs`` uses only those.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    cluster_sizes = {index: len(cluster) for cluster in find_clusters(scores) for index in cluster}
    kept = {pair for pair in scores if cluster_sizes[pair[0]] <= MAX_COMPLETE_CLUSTER_SIZE}
    ranked = sorted(
        scores.keys() - kept,
        key=lambda pair: (samples[pair[0]].store is not samples[pair[1]].store, -scores[pair], pair),
    )
    if ranked:
        graph = coo_array((np.arange(1, len(ranked) + 1), np.transpose(ranked)), shape=(len(samples),) * 2)
        kept.update(ranked[int(rank) - 1] for rank in minimum_spanning_tree(graph).data)
    return {pair: scores[pair] for pair in sorted(kept)}


def describe_pairs(samples: Sequence[Sample], scores: Mapping[IndexPair, float]) -> dict[IndexPair, Pair]:
    """Return a row for each pair, the highest scores first. Clusters are numbered from 1 in that order."""
    order = sorted(scores, key=lambda pair: (-scores[pair], pair))
    clusters = {
        index: (number, len(cluster)) for number, cluster in enumerate(find_clusters(order), 1) for index in cluster
    }
    return {(a, b): _describe_pair(samples[a], samples[b], scores[a, b], *clusters[a]) for a, b in order}


def _fit_projection(whole: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return a (length / 2, components) matrix from the standardized halves of the fingerprints.

    It first whitens the differences between an image and its center crop, which stand in for the differences between
    two images of one lesion. It then applies PCA with partial whitening.
    """
    differences = (whole - center).astype(float)
    variances, eigenvectors = np.linalg.eigh(differences.T @ differences)
    whitening = eigenvectors / np.sqrt(variances + COVARIANCE_SHRINKAGE * variances.mean() + 1e-9)
    _, singular_values, components = np.linalg.svd((whole + center) @ whitening, full_matrices=False)
    exponent = WHITENING_EXPONENT * len(whole) / (len(whole) + HALF_WHITENING_IMAGE_COUNT)
    scales = (singular_values[:COMPONENT_COUNT] + 1e-3 * singular_values[0] + 1e-9) ** exponent
    return whitening @ components[:COMPONENT_COUNT].T / scales


def _find_nearest_neighbors(vectors: np.ndarray, thread_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, K) indices of the nearest neighbors of `vectors`, including themselves, and the similarities."""
    from usearch.index import BatchMatches, Index, MetricKind, search

    count = min(NEIGHBOR_COUNT, len(vectors))
    if len(vectors) <= MAX_EXACT_SEARCH_COUNT:
        batches = np.array_split(vectors, len(vectors) // QUERY_BATCH_SIZE + 1)
        results = [search(vectors, batch, count, MetricKind.IP, exact=True, threads=thread_count) for batch in batches]
        neighbors = np.vstack([result.keys for result in results])
        return neighbors.astype(np.int64), 1 - np.vstack([result.distances for result in results])
    index = Index(ndim=vectors.shape[1], metric=MetricKind.IP, dtype="f32")
    index.add(np.arange(len(vectors)), vectors, threads=thread_count)
    matches = index.search(vectors, count, threads=thread_count)
    assert isinstance(matches, BatchMatches)
    is_valid = np.arange(count) < matches.counts[:, None]
    return np.where(is_valid, matches.keys, 0).astype(np.int64), np.where(is_valid, 1 - matches.distances, -1)


def _describe_pair(first: Sample, second: Sample, score: float, cluster: int, cluster_size: int) -> Pair:
    a = first.record
    b = second.record
    return Pair(
        a=a.id,
        b=b.id,
        score=round(score, 4),
        crosses_splits=a.split != b.split,
        crosses_stores=first.store is not second.store,
        labels_differ=_is_label_conflict(a.label, b.label),
        grouped=bool(set(a.group_keys) & set(b.group_keys)),
        split_a=a.split,
        split_b=b.split,
        label_a=a.label,
        label_b=b.label,
        store_a=str(first.store),
        store_b=str(second.store),
        cluster=cluster,
        cluster_size=cluster_size,
    )


def _is_label_conflict(first: str, second: str) -> bool:
    """Return whether two labels name different diagnoses. The public datasets abbreviate them differently."""
    if is_unknown_label(first) or is_unknown_label(second) or (is_melanoma(first) and is_melanoma(second)):
        return False
    return len({_LABEL_SYNONYMS.get(label, label) for label in map(normalize_label, (first, second))}) > 1
