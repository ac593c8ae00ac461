"""The channels of `compute_channels`, together, against the reference implementation."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermprep.pipeline import DermprepError, compute_channels
from dermprep.pipeline.datasets.source import list_source
from dermprep.pipeline.images.decode import decode_working_image
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.outputs.source_image import to_float16
from reference import channels as reference
from reference.lighting import compute_corrected_value
from tests.pipeline.channels.helpers import add_circular_frame


def assert_channels_match_reference(rgb, actual):
    for name, expected in reference.compute_channels(rgb, actual["angle"]).items():
        # At angles such as 240, different colors project to one value, and rounding decides SA's ranks among them.
        tolerance = 2**-12 if name == "sa" else 1e-5
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=tolerance, err_msg=name)


@pytest.fixture(scope="module", params=["isic2017-small", "isic2017-full-size"])
def real_images(real_data_directory, request):
    entries = list_source("isic2017", str(real_data_directory(request.param))).entries
    stride = len(entries) // 100 or 1
    return [decode_working_image(entry.image.read_bytes(), entry.id, 128, "area")[0] for entry in entries[::stride]]


@pytest.mark.parametrize("seed", range(6))
def test_channels_of_synthetic_image_match_reference(seed):
    rgb = generate_lesion(seed, 48, 64)[0]
    rgb = add_circular_frame(rgb) if seed % 2 else rgb
    assert_channels_match_reference(rgb, compute_channels(rgb))


def test_default_angle_matches_reference():
    rgb = generate_lesion(0, 48, 64)[0]
    assert compute_channels(rgb)["angle"] == reference.find_invariant_angle(rgb)


def test_corrected_v_matches_reference():
    rgb = generate_lesion(0, 96, 128)[0]
    np.testing.assert_allclose(compute_channels(rgb)["corrected_v"], compute_corrected_value(rgb), atol=1e-5)


def test_channels_of_real_images_match_reference(real_images):
    for rgb in real_images:
        assert_channels_match_reference(rgb, compute_channels(rgb))


def test_angles_of_real_images_match_reference(real_images):
    is_equal = [compute_channels(rgb)["angle"] == reference.find_invariant_angle(rgb) for rgb in real_images]
    assert np.mean(is_equal) >= 0.98


def test_explicit_angle_replaces_search():
    rgb = generate_lesion(0, 32, 32)[0]
    channels = compute_channels(rgb, angle=1)
    assert channels["angle"] == 1
    assert_channels_match_reference(rgb, channels)


@given(st.integers(0, 10**6), st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 2, 5, 256]))
def test_any_image_gives_valid_channels(seed, height, width, level_count):
    rgb = np.random.default_rng(seed).integers(0, level_count, (height, width, 3)).astype(np.uint8)
    channels = compute_channels(rgb)
    assert 1 <= channels.pop("angle") <= 360
    for name, values in channels.items():
        assert np.isfinite(values).all(), name
        assert values.shape[-2:] == (height, width), name


@pytest.mark.parametrize(
    "array",
    [np.zeros((4, 4, 3)), np.zeros((4, 4), np.uint8), np.zeros((0, 4, 3), np.uint8)],
    ids=["float", "grayscale", "empty"],
)
def test_invalid_array_is_rejected(array):
    with pytest.raises(DermprepError, match="uint8 array of shape"):
        compute_channels(array)


def test_float16_conversion_matches_numpy():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=50_000) * 10 ** rng.uniform(-9, 3.5, 50_000)).astype(np.float32)
    assert to_float16(values).tobytes() == values.astype(np.float16).tobytes()


def test_pipeline_api_does_not_import_torch():
    code = "from dermprep.pipeline import *; import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
