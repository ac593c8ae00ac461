import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from sklearn import metrics

from dermprep.model.evaluation.results import compute_distance_metrics, compute_overlap_metrics
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.rle import RunLengthMask

EMPTY_MASK = RunLengthMask.create_empty(30, 40)
FULL_MASK = EMPTY_MASK.to_inverted()


def find_border(mask):
    return mask & ~ndimage.binary_erosion(mask)


@pytest.mark.parametrize("lesion_fraction", [0, 0.3, 1])
@pytest.mark.parametrize("error_rate", [0, 0.1, 0.5])
@pytest.mark.parametrize("seed", range(2))
def test_overlap_metrics_match_scikit_learn(seed, lesion_fraction, error_rate):
    rng = np.random.default_rng(seed)
    truth = rng.random((9, 11)) < lesion_fraction
    predicted = truth ^ (rng.random((9, 11)) < error_rate)
    labels = truth.ravel(), predicted.ravel()
    jaccard = metrics.jaccard_score(*labels, zero_division=1)
    assert compute_overlap_metrics(
        RunLengthMask.from_array(truth), RunLengthMask.from_array(predicted)
    ) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(*labels),
            "dice": metrics.f1_score(*labels, zero_division=1),
            "jaccard": jaccard,
            "thresholded_jaccard": jaccard * (jaccard >= 0.65),
            "sensitivity": metrics.recall_score(*labels, zero_division=1),
            "specificity": metrics.recall_score(*labels, pos_label=False, zero_division=1),
        }
    )


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_border_pixels_match_scipy_erosion(mask):
    for pixels in (mask, ~mask):
        assert np.array_equal(RunLengthMask.from_array(pixels).find_border_pixels(), np.argwhere(find_border(pixels)))


@pytest.mark.parametrize("seed", range(4))
def test_distance_metrics_match_distance_transform(seed):
    masks = [generate_lesion(seed, 60, 80)[1], np.roll(generate_lesion(seed + 9, 60, 80)[1], 25, axis=1)]
    first, second = map(find_border, masks)
    distances = [ndimage.distance_transform_edt(~second)[first], ndimage.distance_transform_edt(~first)[second]]
    expected = {"hd95": max(np.percentile(x, 95) for x in distances), "assd": np.concatenate(distances).mean()}
    assert compute_distance_metrics(*map(RunLengthMask.from_array, masks)) == pytest.approx(expected)


def test_distance_between_empty_masks_is_zero():
    assert compute_distance_metrics(EMPTY_MASK, EMPTY_MASK) == {"hd95": 0, "assd": 0}


@pytest.mark.parametrize("masks", [(EMPTY_MASK, FULL_MASK), (FULL_MASK, EMPTY_MASK)])
def test_distance_to_one_empty_mask_is_image_diagonal(masks):
    assert compute_distance_metrics(*masks) == {"hd95": 50, "assd": 50}
