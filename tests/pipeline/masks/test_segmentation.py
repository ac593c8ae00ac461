from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation, convert_to_label_map


def generate_labels(seed, shape=(9, 13), label_count=4):
    return np.random.default_rng(seed).integers(0, label_count, shape, np.uint8)


def test_text_round_trip_keeps_classes_and_ignore_pixels():
    values = np.array([0, 1, 255], np.uint8)[generate_labels(0, (2, 9, 13), 3)]
    decoded = Segmentation.from_text(Segmentation.from_array(values).to_text())
    assert np.array_equal(decoded.to_resized_array(9, 13, overlap=True), values)


@given(st.integers(0, 99), st.integers(0, 8), st.integers(0, 12), st.integers(1, 9), st.integers(1, 13))
def test_crop_equals_array_slice(seed, top, left, height, width):
    labels = generate_labels(seed)
    box = Box(top, left, min(top + height, 9), min(left + width, 13))
    cropped = Segmentation.from_label_map(labels, 3).to_cropped(box)
    assert cropped.to_text() == Segmentation.from_label_map(labels[box.slices], 3).to_text()


@given(st.integers(0, 99), st.integers(0, 3), st.integers(0, 3), st.integers(0, 3))
def test_embedding_equals_array_padding(seed, top, left, margin):
    mask = generate_labels(seed) > 0
    padded = np.pad(mask, ((top, margin), (left, margin)))
    embedded = RunLengthMask.from_array(mask).to_embedded(Box(top, left, top + 9, left + 13), *padded.shape)
    assert embedded.to_text() == RunLengthMask.from_array(padded).to_text()


@pytest.mark.parametrize("seed", range(5))
def test_exclusive_scores_equal_argmax_of_upsampled_scores(seed):
    scores = np.random.default_rng(seed).dirichlet(np.ones(4), (6, 6)).astype(np.float32).transpose(2, 0, 1)[:3]
    upsampled = np.stack([Image.fromarray(x.copy()).resize((41, 29), Image.Resampling.BILINEAR) for x in scores])
    expected = np.where(upsampled.sum(axis=0) > 0.7, upsampled.argmax(axis=0) + 1, 0)
    actual = Segmentation.from_exclusive_scores(scores, 0.7, partial(RunLengthMask.from_scores, height=29, width=41))
    assert np.array_equal(actual.to_label_map(), expected)


def test_downscaling_exclusive_classes_leaves_no_hole_where_they_meet():
    labels = np.array([[1, 2, 3], [1, 2, 3], [1, 2, 1]], np.uint8)
    assert convert_to_label_map(Segmentation.from_label_map(labels, 3).to_resized_array(1, 1)).tolist() == [[1]]


def test_foreground_is_known_where_any_class_is_present():
    values = np.array([[[1, 0]], [[255, 255]]], np.uint8)
    assert Segmentation.from_array(values).ignored_foreground.to_array().tolist() == [[0, 255]]
