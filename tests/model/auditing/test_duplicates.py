import numpy as np
import pytest

from dermprep.model.auditing import duplicates
from dermprep.model.auditing.duplicates import project_fingerprints, score_neighbor_pairs


@pytest.fixture(scope="module")
def paired_vectors():
    """300 projected fingerprints, of which the first 20 are near-duplicates of the last 20."""
    fingerprints = np.random.default_rng(0).normal(size=(300, 80)).astype(np.float32)
    fingerprints[:20] = fingerprints[280:] + 0.2 * fingerprints[:20]
    return project_fingerprints(fingerprints.__getitem__, 300)


def test_exact_search_finds_the_near_duplicates(paired_vectors):
    assert set(score_neighbor_pairs(paired_vectors, 0.5, 1)) == {(index, 280 + index) for index in range(20)}


def test_approximate_search_equals_exact_search(paired_vectors, monkeypatch):
    expected = score_neighbor_pairs(paired_vectors, 0.5, 1)
    monkeypatch.setattr(duplicates, "MAX_EXACT_SEARCH_COUNT", 0)
    assert score_neighbor_pairs(paired_vectors, 0.5, 1) == pytest.approx(expected)


def test_local_density_does_not_hide_an_image_with_many_copies():
    rng = np.random.default_rng(0)
    fingerprints = np.tile(rng.normal(size=(300, 40)), 2) + rng.normal(0, 0.3, (300, 80))
    fingerprints[:30] = fingerprints[0] + rng.normal(0, 0.05, (30, 80))
    pairs = score_neighbor_pairs(project_fingerprints(fingerprints.__getitem__, 300), 0.3, 1)
    assert {index for pair in pairs for index in pair} == set(range(30))
