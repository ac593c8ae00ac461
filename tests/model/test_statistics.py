import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dermprep.model.statistics import compute_auc, compute_mean_intervals, run_permutation_test

VALUES = np.random.default_rng(0).normal(0.3, 1, 30)
GROUP_IDS = np.arange(30)


def test_interval_width_matches_normal_approximation():
    width = np.ptp(compute_mean_intervals(VALUES[:, None], GROUP_IDS))
    assert width == pytest.approx(2 * 1.96 * VALUES.std() / 30**0.5, rel=0.1)


def test_repeated_images_of_a_group_do_not_narrow_interval():
    expected = compute_mean_intervals(VALUES[:, None], GROUP_IDS)
    assert compute_mean_intervals(VALUES.repeat(9)[:, None], GROUP_IDS.repeat(9)) == pytest.approx(expected)


def test_interval_of_single_group_is_nan():
    assert np.isnan(compute_mean_intervals(VALUES[:, None], np.zeros(30))).all()


def test_repeated_images_of_a_group_do_not_lower_p_value():
    assert run_permutation_test(VALUES.repeat(9), GROUP_IDS.repeat(9)) == run_permutation_test(VALUES, GROUP_IDS) > 0.01


def test_p_value_approximates_exact_permutation_test():
    assert run_permutation_test(np.ones(5), np.arange(5)) == pytest.approx(2 / 32, abs=0.01)


def test_auc_matches_scikit_learn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    scores, is_positive, weights = rng.integers(0, 9, 50), rng.random(50) < 0.4, rng.random(50)
    expected = roc_auc_score(is_positive, scores, sample_weight=weights)
    assert compute_auc(scores, is_positive, weights) == pytest.approx(expected)
