import numpy as np

from dermprep.pipeline.channels.bands import compute_density_gray, compute_normalized_red
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.pipeline.channels.helpers import create_constant_image


def test_normalized_red_of_black_is_one_third():
    assert np.allclose(compute_normalized_red(create_constant_image(0)), 1 / 3)


def test_gray_of_constant_image_is_zero():
    assert not compute_density_gray(create_constant_image((200, 120, 90))).any()


def test_gray_is_positive_on_pigment_and_negative_on_skin():
    rgb, mask = generate_lesion(3)
    gray = compute_density_gray(rgb)
    assert gray[mask].mean() > 0 > gray[~mask].mean()
