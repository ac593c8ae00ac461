"""The search for similar perceptual hashes behind `find_duplicates`, at the scale of a large store."""

import tracemalloc

import numpy as np
import pytest

from dermprep.pipeline.grouping import find_connected_components
from dermprep.pipeline.images import neighbors, perceptual_hash


def create_clustered_hashes(count, cluster_count):
    """Return perceptual hashes that differ by a few bits from those with the same index modulo `cluster_count`."""
    rng = np.random.default_rng(0)
    table = rng.integers(0, 256, (cluster_count, 44), np.uint8)[np.arange(count) % cluster_count]
    table[:, :12] = 128
    table[:, -2:] = rng.integers(0, 256, (count, 2))
    return [row.tobytes().hex() for row in table]


def test_only_hashes_with_similar_colors_are_compared(monkeypatch):
    table = np.random.default_rng(0).integers(0, 256, (20_000, 44), np.uint8)
    table[-100:] = table[:100]
    candidates = []
    find_candidates = perceptual_hash._find_candidates

    def record_candidates(*arguments):
        candidates.extend(find_candidates(*arguments))
        return candidates

    monkeypatch.setattr(perceptual_hash, "_find_candidates", record_candidates)
    pairs = set(perceptual_hash.find_similar_pairs([row.tobytes().hex() for row in table]))
    assert pairs == {(index, 19_900 + index) for index in range(100)}
    assert sum(len(first) for first, _ in candidates) < 200


def test_grid_search_equals_brute_force(monkeypatch):
    monkeypatch.setattr(neighbors, "BATCH_SIZE", 64)
    points = np.random.default_rng(0).integers(0, 7, (300, 12)).astype(np.int16)
    points[::2] += 249
    distances = np.abs(points[:, None] - points).max(axis=2)
    batches = neighbors.find_close_pairs(points, 3, np.arange(300))
    pairs = [pair for batch in batches for pair in zip(*batch, strict=True)]
    assert sorted(pairs) == list(zip(*np.nonzero(np.triu(distances <= 3, 1)), strict=True)) != []


@pytest.mark.parametrize("max_brute_force_count", [0, 1000], ids=["grid", "brute force"])
def test_similar_pairs_are_a_spanning_tree_of_each_cluster(monkeypatch, max_brute_force_count):
    monkeypatch.setattr(perceptual_hash, "MAX_BRUTE_FORCE_COUNT", max_brute_force_count)
    pairs = list(perceptual_hash.find_similar_pairs(create_clustered_hashes(300, 3)))
    assert len(pairs) == 297
    assert find_connected_components(range(300), pairs) == [list(range(start, 300, 3)) for start in range(3)]


@pytest.mark.parametrize("count", [4000, 6000])
def test_one_large_cluster_is_found_in_little_memory(count):
    hashes = create_clustered_hashes(count, 1)
    list(perceptual_hash.find_similar_pairs(hashes))  # loads numba
    tracemalloc.start()
    list(perceptual_hash.find_similar_pairs(hashes))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50e6
