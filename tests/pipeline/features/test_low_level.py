import numpy as np
import pytest

from dermprep.pipeline.features.low_level import compute_stored_features
from dermprep.pipeline.features.names import INTUITIVE_NAMES
from tests.pipeline.features.helpers import BROWN_IMAGE, RADIUS, X, Y


@pytest.mark.parametrize("mask", [RADIUS < 0, RADIUS < 3, None], ids=["empty", "below minimum area", "missing"])
def test_features_are_nan_without_measurable_lesion(mask):
    assert np.isnan(compute_stored_features(BROWN_IMAGE, mask)[1:]).all()


@pytest.mark.parametrize("mask", [RADIUS >= 0, Y == 0.5, np.abs(X - Y) < 0.5], ids=["full", "row", "diagonal"])
def test_intuitive_features_of_degenerate_mask_are_finite(mask):
    assert np.isfinite(compute_stored_features(BROWN_IMAGE, mask)[: 1 + len(INTUITIVE_NAMES)]).all()
