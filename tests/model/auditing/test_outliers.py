import numpy as np
import pytest
from scipy import ndimage

from dermprep.model.auditing.outliers import (
    compute_outlier_scores,
    find_image_issue,
    find_label_issues,
    find_mask_issue,
)
from dermprep.pipeline.images.synthetic import generate_lesion


@pytest.fixture(scope="module")
def off_center_lesion():
    rgb, mask = generate_lesion(0, 68, 68)
    return np.pad(rgb, [(0, 60), (0, 60), (0, 0)], "edge"), np.pad(mask, (0, 60), "edge")


def test_outlier_score_discounts_directions_of_high_variance():
    rng = np.random.default_rng(0)
    fingerprints = rng.normal(size=(60, 1)) * np.ones(40) + rng.normal(0, 0.1, (60, 40))
    fingerprints[0] = 3
    fingerprints[1] = np.resize([1.5, -1.5], 40)
    scores = compute_outlier_scores(fingerprints.__getitem__, np.ones(60, bool))
    assert scores[1] > 4 * scores[0]


def test_duplicates_do_not_make_other_images_outliers():
    fingerprints = np.random.default_rng(0).normal(size=(600, 10))
    fingerprints[100:] = fingerprints[0] + fingerprints[100:] / 100
    assert compute_outlier_scores(fingerprints.__getitem__, np.arange(600) < 100).max() < 50


def test_typical_image_has_no_issue():
    assert find_image_issue(generate_lesion(0, 128, 128)[0], 1) is None


@pytest.mark.parametrize(
    ("transform", "outlier_score", "expected_type"),
    [
        (lambda rgb: ndimage.gaussian_filter(rgb, (3, 3, 0)), 1, "blurred"),
        (lambda rgb: rgb[..., ::-1], 3.5, "not skin"),
        (lambda rgb: rgb // 20, 1, "blank"),
    ],
)
def test_degraded_image_has_an_issue(transform, outlier_score, expected_type):
    assert find_image_issue(transform(generate_lesion(0, 128, 128)[0]), outlier_score)[0] == expected_type


def test_correct_mask_has_no_issue(off_center_lesion):
    rgb, mask = off_center_lesion
    assert find_mask_issue(mask, rgb) == ""


@pytest.mark.parametrize(
    ("transform", "expected_reason"),
    [(np.flipud, "rotated or flipped"), (np.logical_not, "inverted"), (np.zeros_like, "empty")],
)
def test_transformed_mask_has_an_issue(off_center_lesion, transform, expected_reason):
    rgb, mask = off_center_lesion
    assert expected_reason in find_mask_issue(transform(mask), rgb)


def test_label_that_differs_from_its_cluster_has_an_issue():
    vectors = np.repeat(np.eye(2), 200, axis=0) + np.random.default_rng(0).normal(0, 0.05, (400, 2))
    labels = ["Nevus"] * 200 + ["melanoma"] * 199 + ["nevus"]
    assert [index for index, _ in find_label_issues(labels, vectors, np.arange(400))] == [399]
