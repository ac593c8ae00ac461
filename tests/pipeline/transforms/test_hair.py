from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dermprep.pipeline.transforms.hair import remove_hair

SKIN_COLOR = (220, 170, 150)
HAIR_COLOR = (40, 30, 25)
LESION_COLOR = (120, 75, 55)


def create_skin(size=256, color=SKIN_COLOR):
    noise = np.random.default_rng(0).integers(-2, 3, (size, size * 5 // 4, 1))
    return (noise + color).astype(np.uint8)


def get_coordinates(rgb):
    """Return (y, x) from the center, in units of the shorter side."""
    y, x = np.indices(rgb.shape[:2], sparse=True)
    return (y - rgb.shape[0] / 2) / len(rgb), (x - rgb.shape[1] / 2) / len(rgb)


def draw_hair(rgb, degrees=30, color=HAIR_COLOR):
    """Return `rgb` with an anti-aliased parabola through its center."""
    y, x = get_coordinates(rgb)
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    distance = np.abs(y * cosine - x * sine - 0.4 * (y * sine + x * cosine) ** 2)
    alpha = ((0.004 - distance) * len(rgb) + 0.5).clip(0, 1)[..., None]
    return np.rint((1 - alpha) * rgb + alpha * color).astype(np.uint8)


def compute_error_ratio(clean, hairy):
    return np.abs(remove_hair(hairy).astype(int) - clean).sum() / np.abs(hairy.astype(int) - clean).sum()


@pytest.mark.parametrize("degrees", [0, 8, 37, 45, 90, 113, 135, 172])
def test_hair_is_removed_at_any_orientation(degrees):
    clean = create_skin()
    assert compute_error_ratio(clean, draw_hair(clean, degrees)) < 0.15


@pytest.mark.parametrize("size", [150, 384, 512, 1100])
def test_hair_is_removed_at_any_resolution(size):
    clean = create_skin(size)
    assert compute_error_ratio(clean, draw_hair(clean)) < 0.15


def test_crossing_hairs_are_removed():
    clean = create_skin()
    assert compute_error_ratio(clean, draw_hair(draw_hair(clean, 20), 100)) < 0.15


def test_hair_is_removed_from_dark_skin():
    clean = create_skin(color=(75, 50, 40))
    assert compute_error_ratio(clean, draw_hair(clean, color=(20, 15, 15))) < 0.25


def test_hair_is_removed_across_lesion_border():
    clean = create_skin()
    clean[np.hypot(*get_coordinates(clean)) < 0.3] = LESION_COLOR
    assert compute_error_ratio(clean, draw_hair(clean)) < 0.2


@pytest.mark.parametrize("structure", ["none", "lesion", "globules", "black_bar"])
def test_hairless_image_is_unchanged(structure):
    rgb = create_skin(512)
    y, x = get_coordinates(rgb)
    is_lesion = np.hypot(y, x) < 0.3
    masks = {
        "none": np.zeros_like(is_lesion),
        "lesion": is_lesion,
        "globules": is_lesion & (np.hypot(y % 0.04 - 0.02, x % 0.04 - 0.02) < 0.008),
        "black_bar": np.broadcast_to(y < -0.492, is_lesion.shape),
    }
    rgb[masks[structure]] = LESION_COLOR
    np.testing.assert_array_equal(remove_hair(rgb), rgb)


def test_under_two_percent_of_honeycomb_pigment_network_changes():
    rgb = create_skin(512)
    y, x = get_coordinates(rgb)
    is_lesion = np.hypot(y, x) < 0.3
    waves = sum(np.cos(600 * (y * np.sin(angle) + x * np.cos(angle))) for angle in np.radians([10, 70, 130]))
    rgb[is_lesion & (waves < -0.9)] = LESION_COLOR
    assert (remove_hair(rgb) != rgb).any(axis=2).sum() < 0.02 * is_lesion.sum()


def test_dark_frame_inside_bright_edge_is_unchanged():
    rgb = create_skin()
    rgb[:, 1:4] = 0
    np.testing.assert_array_equal(remove_hair(rgb), rgb)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (31, 40), (32, 32), (32, 900), (900, 32)])
@pytest.mark.parametrize("level", [0, 255])
def test_constant_image_is_unchanged(shape, level):
    rgb = np.full((*shape, 3), level, np.uint8)
    np.testing.assert_array_equal(remove_hair(rgb), rgb, strict=True)


def test_input_is_not_modified():
    hairy = draw_hair(create_skin())
    remove_hair(hairy)
    np.testing.assert_array_equal(hairy, draw_hair(create_skin()))


def test_concurrent_calls_equal_sequential_calls():
    images = [draw_hair(create_skin(), degrees) for degrees in range(0, 180, 30)]
    with ThreadPoolExecutor(3) as executor:
        np.testing.assert_array_equal(list(executor.map(remove_hair, images)), list(map(remove_hair, images)))
