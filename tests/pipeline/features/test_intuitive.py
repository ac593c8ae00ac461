from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from dermprep.pipeline.features.low_level import extract_lesion
from dermprep.pipeline.features.names import INTUITIVE_NAMES
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.morphology import dilate_mask, find_largest_region
from tests.pipeline.features.helpers import BROWN_IMAGE, RADIUS, X, Y

DISK = RADIUS < 120
STAR = 110 * (1 + 0.3 * np.cos(12 * np.arctan2(Y, X))) > RADIUS
HALF_DISK = DISK & (Y > 0)


def measure_features(mask, rgb=BROWN_IMAGE):
    return dict(zip(INTUITIVE_NAMES, extract_lesion(rgb, mask).compute_intuitive_features(), strict=True))


@cache
def generate_large_lesion(seed):
    return generate_lesion(seed, 512, 512)


def generate_random_mask(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 40)), 1) > 0


def test_features_of_disk_are_near_zero():
    assert max(measure_features(DISK).values()) < 0.01


def test_features_of_ellipse_are_near_zero():
    assert max(measure_features(np.hypot((X + Y) / 2, X - Y) < 100).values()) < 0.02


def test_color_asymmetry_of_red_and_blue_halves_is_near_one():
    rgb = np.where((X + 2 * Y > 0)[..., None], (200, 0, 0), (0, 0, 200)).astype(np.uint8)
    assert measure_features(DISK, rgb)["colour_asymmetry"] > 0.97


def test_hue_histogram_wraps_at_red():
    rgb = np.where((X > 0)[..., None], (200, 52, 50), (200, 50, 52)).astype(np.uint8)
    assert measure_features(DISK, rgb)["colour_asymmetry"] < 0.25


@pytest.mark.parametrize(("name", "minimum"), [("fine_border_irregularity", 0.3), ("coarse_border_irregularity", 0.4)])
def test_star_has_irregular_border(name, minimum):
    assert measure_features(STAR)[name] > minimum


def test_star_is_symmetric_about_major_axis():
    assert measure_features(STAR)["major_axis_asymmetry"] < 0.01


def test_major_axis_asymmetry_of_half_disk_matches_formula():
    offset = 4 / (3 * np.pi)  # the centroid's distance from the diameter, in radii
    fraction = (np.arccos(offset) - offset * np.sqrt(1 - offset**2)) / (np.pi / 2)  # of the area beyond the centroid
    features = measure_features(HALF_DISK)
    assert features["major_axis_asymmetry"] == pytest.approx(1 - 2 * fraction, abs=0.003)
    assert features["major_axis_asymmetry_ratio"] == pytest.approx((1 - 2 * fraction) / fraction, abs=0.006)


def test_half_disk_is_symmetric_about_minor_axis():
    assert measure_features(HALF_DISK)["minor_axis_asymmetry"] < 0.002


def test_half_disk_is_structurally_asymmetric():
    assert measure_features(HALF_DISK)["structural_asymmetry"] > 0.1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda image: image.rotate(37, Image.Resampling.BILINEAR), id="rotation"),
        pytest.param(lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), id="reflection"),
        pytest.param(lambda image: image.resize((360, 360)), id="scaling"),
    ],
)
def test_features_are_invariant_to_similarity_transform(seed, transform):
    rgb, mask = generate_large_lesion(seed)
    transformed_mask = np.asarray(transform(Image.fromarray(mask).convert("L"))) > 127
    actual = measure_features(transformed_mask, np.asarray(transform(Image.fromarray(rgb))))
    assert actual == pytest.approx(measure_features(mask, rgb), abs=0.02)


def test_small_regions_and_holes_are_ignored():
    assert measure_features(DISK & (RADIUS > 30) | (np.hypot(X - 200, Y) < 9)) == measure_features(DISK)


@given(st.integers(0, 999))
def test_largest_region_matches_scipy(seed):
    mask = generate_random_mask(seed)
    labels = ndimage.label(mask, np.ones((3, 3)))[0]
    largest_region = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
    assert np.array_equal(find_largest_region(mask), ndimage.binary_fill_holes(largest_region))


@given(st.integers(0, 999), st.floats(1, 5))
def test_dilation_matches_scipy(seed, radius):
    mask = generate_random_mask(seed)
    assert np.array_equal(dilate_mask(mask, radius), ndimage.distance_transform_edt(~mask) <= radius)
