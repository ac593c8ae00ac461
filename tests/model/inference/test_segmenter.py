import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from dermprep.model import Prediction, load
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.frame import Box, Frame


def create_prediction(scores, **post_processing):
    box = Box(0, 0, *scores.shape)
    return Prediction(
        scores[None].astype(np.float32),
        PostProcessing(**post_processing),
        Frame(*scores.shape, 0, box, box),
    )


def test_confidence_decreases_with_boundary_blur():
    square = np.pad(np.ones((24, 24)), 20)
    sharp, soft, blurred = (create_prediction(ndimage.gaussian_filter(square, sigma)).confidence for sigma in (0, 1, 5))
    assert 1 > sharp > soft > blurred > 0


def test_confidence_of_empty_mask_is_zero():
    assert create_prediction(np.zeros((64, 64))).confidence == 0


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_region_count_matches_scipy(mask):
    for pixels in (mask, ~mask):
        assert create_prediction(pixels).regions == ndimage.label(pixels, np.ones((3, 3)))[1]


@pytest.mark.parametrize(("cleanup", "expected_area"), [("none", 62), ("largest", 62), ("hull", 64)])
def test_cleanup_keeps_one_filled_region(cleanup, expected_area):
    scores = np.zeros((16, 16))
    scores[2:10, 2:10] = 1
    scores[5, 5] = 0  # a hole
    scores[13, 13] = 1  # an isolated pixel
    scores[2:4, 5] = 0  # a concavity
    assert create_prediction(scores, cleanup=cleanup).mask.sum() == expected_area


@pytest.mark.parametrize("cleanup", ["largest", "hull"])
@pytest.mark.parametrize(("size", "probability", "is_kept"), [(20, 0.6, True), (6, 0.95, True), (6, 0.6, False)])
def test_cleanup_keeps_second_region_only_if_large_or_confident(cleanup, size, probability, is_kept):
    scores = np.zeros((64, 64))
    scores[2:30, 2:30] = 1
    scores[40 : 40 + size, 40 : 40 + size] = probability
    assert create_prediction(scores, cleanup=cleanup).mask.sum() == 28**2 + is_kept * size**2


@pytest.mark.parametrize("pixels", [np.zeros((8, 8), np.uint8), np.zeros((3, 8, 8), np.uint8), np.zeros((8, 8, 3))])
def test_predict_rejects_invalid_shape_or_dtype(trained_run, pixels):
    with pytest.raises(DermprepError, match=r"uint8 array of shape \(H, W, 3\)"):
        load(trained_run).predict(pixels)
