"""Each operation on a run-length mask equals the same operation on its pixels."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from dermprep.pipeline.masks.rle import RunLengthMask
from reference.lighting import resize_area

SMALL_MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7))
MASK_PAIRS = st.builds(
    lambda seed, height, width: np.random.default_rng(seed).random((2, height, width)) < 0.4,
    st.integers(0, 999),
    st.integers(1, 30),
    st.integers(1, 30),
)


@given(MASK_PAIRS)
def test_text_round_trip_preserves_pixels(masks):
    assert np.array_equal(
        RunLengthMask.from_text(RunLengthMask.from_array(masks[0]).to_text()).to_array() > 0, masks[0]
    )


@given(MASK_PAIRS)
def test_area_and_intersection_equal_pixel_counts(masks):
    first, second = RunLengthMask.from_array(masks[0]), RunLengthMask.from_array(masks[1])
    assert (first.area, first.count_intersection(second)) == (masks[0].sum(), masks.all(axis=0).sum())


@given(MASK_PAIRS)
def test_resizing_equals_area_averaging(masks):
    assert np.array_equal(
        RunLengthMask.from_array(masks[0]).to_resized_array(7, 12), resize_area(masks[0] * 255, 7, 12) > 127
    )


@given(SMALL_MASKS)
def test_transpose_equals_array_transpose(mask):
    assert RunLengthMask.from_array(mask).to_transposed().to_text() == RunLengthMask.from_array(mask.T).to_text()


@given(SMALL_MASKS)
def test_voting_equals_pixelwise_majority(mask):
    flips = [mask, mask[::-1], mask[:, ::-1]]
    majority = RunLengthMask.from_votes(list(map(RunLengthMask.from_array, flips)), 2)
    assert majority.to_text() == RunLengthMask.from_array(np.sum(flips, axis=0) >= 2).to_text()


@given(st.integers(0, 999), st.integers(8, 70), st.integers(8, 70))
def test_thresholding_equals_upsampling_first(seed, height, width):
    scores = np.random.default_rng(seed).random((8, 8), np.float32)
    upsampled = np.asarray(Image.fromarray(scores).resize((width, height), Image.Resampling.BILINEAR))
    mismatches = (RunLengthMask.from_scores(scores, 0.5, height, width).to_array() > 0) != (upsampled > 0.5)
    assert (np.abs(upsampled[mismatches] - 0.5) < 1e-5).all()
