import numpy as np
import pytest
from skimage.color import rgb2hsv

from dermprep.pipeline.channels.illumination import compute_corrected_value, fit_illumination
from dermprep.pipeline.images.synthetic import generate_lesion
from reference import lighting as reference
from tests.pipeline.channels.helpers import add_circular_frame

Y, X = np.meshgrid(np.linspace(-1, 1, 300), np.linspace(-1, 1, 400), indexing="ij")
SHADING = 0.85 + 0.1 * X - 0.05 * Y - 0.12 * X * X - 0.06 * Y * Y + 0.04 * X * Y


@pytest.fixture(scope="module")
def shaded_image():
    reflectance = np.where((np.hypot(X, Y) < 0.35)[..., None], (110, 70, 50), (240, 190, 160))
    noise = np.random.default_rng(0).normal(0, 1.5, reflectance.shape)
    return (reflectance * SHADING[..., None] + noise).round().astype(np.uint8)


@pytest.mark.parametrize("seed", range(2))
def test_corrected_value_matches_reference(seed):
    rgb = generate_lesion(seed, 96, 128)[0]
    np.testing.assert_allclose(compute_corrected_value(rgb), reference.compute_corrected_value(rgb), atol=1e-5)


def test_gain_cancels_quadratic_shading(shaded_image):
    residual = fit_illumination(shaded_image).compute_gain(*SHADING.shape) * SHADING
    assert residual.std() / residual.mean() < 0.01 < 0.09 < SHADING.std() / SHADING.mean()


def test_correction_changes_only_value(shaded_image):
    corrected = fit_illumination(shaded_image).correct_image(shaded_image)
    hue_change, saturation_change, value_change = np.abs(rgb2hsv(corrected) - rgb2hsv(shaded_image)).mean(axis=(0, 1))
    assert hue_change < 0.003
    assert saturation_change < 0.005 < value_change


def test_value_is_unchanged_without_skin_in_corners():
    rgb = add_circular_frame(generate_lesion(1, 128, 128)[0])
    rgb[:24] = rgb[-24:] = 0
    np.testing.assert_allclose(compute_corrected_value(rgb), rgb.max(axis=2) / 255, atol=1e-6)
