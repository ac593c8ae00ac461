import numpy as np
import pytest

from dermprep.pipeline.transforms.color import MAX_GAIN, apply_shades_of_gray


def create_tinted_image(tint=(1.0, 0.7, 0.6)):
    return np.rint(np.random.default_rng(0).integers(0, 200, (40, 60, 3)) * tint).astype(np.uint8)


def test_matches_floating_point_formula():
    rgb = create_tinted_image()
    illuminant = np.mean(rgb.astype(float) ** 6, axis=(0, 1)) ** (1 / 6)
    expected = np.rint(rgb / (np.sqrt(3) * illuminant / np.linalg.norm(illuminant))).astype(np.uint8)
    np.testing.assert_array_equal(apply_shades_of_gray(rgb), expected, strict=True)


@pytest.mark.parametrize("level", [0, 1, 128, 255])
@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 7, 3)])
def test_gray_image_is_unchanged(level, shape):
    rgb = np.full(shape, level, np.uint8)
    np.testing.assert_array_equal(apply_shades_of_gray(rgb), rgb, strict=True)


def test_black_frame_does_not_change_gains():
    rgb = create_tinted_image()
    framed = np.pad(rgb, ((9, 9), (9, 9), (0, 0)))
    np.testing.assert_array_equal(apply_shades_of_gray(framed)[9:-9, 9:-9], apply_shades_of_gray(rgb))


def test_gain_of_almost_empty_channel_is_limited():
    rgb = np.full((4, 4, 3), (200, 2, 0), np.uint8)
    assert apply_shades_of_gray(rgb)[0, 0, 1:].tolist() == [2 * MAX_GAIN, 0]


def test_overflow_is_clipped():
    rgb = create_tinted_image()
    rgb[0, 0] = 255
    assert apply_shades_of_gray(rgb)[0, 0, 2] == 255


def test_input_is_not_modified():
    rgb = create_tinted_image()
    apply_shades_of_gray(rgb)
    np.testing.assert_array_equal(rgb, create_tinted_image())


def test_non_contiguous_input_equals_its_copy():
    view = create_tinted_image()[3:30, 5:40]
    np.testing.assert_array_equal(apply_shades_of_gray(view), apply_shades_of_gray(view.copy()))
