import numpy as np
import pytest

from dermprep.pipeline.channels.intrinsic import attenuate_shading, compute_intrinsic, find_invariant_angle
from dermprep.pipeline.images.synthetic import generate_lesion
from reference import channels as reference
from tests.pipeline.channels.helpers import add_circular_frame, create_constant_image

CONSTANT_IMAGE = create_constant_image((200, 120, 90))


@pytest.mark.parametrize("seed", range(6))
def test_angle_matches_reference(seed):
    rgb = generate_lesion(seed, 48, 64)[0]
    rgb = add_circular_frame(rgb) if seed % 2 else rgb
    assert find_invariant_angle(rgb) == reference.find_invariant_angle(rgb)


def test_angle_of_constant_image_is_one():
    assert find_invariant_angle(CONSTANT_IMAGE) == 1


def test_shading_attenuation_leaves_constant_image_unchanged():
    attenuated = attenuate_shading(CONSTANT_IMAGE, compute_intrinsic(CONSTANT_IMAGE, 1))
    np.testing.assert_allclose(attenuated, np.moveaxis(CONSTANT_IMAGE, 2, 0) / 255, atol=1e-6)
