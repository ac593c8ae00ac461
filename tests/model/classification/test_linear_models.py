import numpy as np
import pytest
from sklearn.linear_model import Ridge

from dermprep.model.classification.linear_models import RIDGE_PENALTIES, _fit_ridge_path


@pytest.mark.parametrize("shape", [(40, 8), (12, 30)], ids=["more images", "more components"])
def test_ridge_path_matches_separate_class_balanced_fits(shape):
    components = np.random.default_rng(0).normal(size=shape)
    is_positive = np.arange(len(components)) % 4 == 0
    sample_weights = np.where(is_positive, 2, 2 / 3) / len(components)
    fits = zip(RIDGE_PENALTIES, *_fit_ridge_path(components, is_positive, RIDGE_PENALTIES), strict=True)
    for penalty, weights, intercept in fits:
        expected = Ridge(penalty).fit(components, 2 * is_positive - 1, sample_weights).predict(components)
        assert components @ weights + intercept == pytest.approx(expected / expected.std())
