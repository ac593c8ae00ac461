import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dermprep.pipeline.images.resize import resize_area
from reference import lighting


@given(st.integers(0, 99), *[st.integers(1, 40)] * 4)
def test_area_resizing_matches_reference(seed, height, width, new_height, new_width):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    assert np.array_equal(
        resize_area(pixels, new_height, new_width), lighting.resize_area(pixels, new_height, new_width)
    )
