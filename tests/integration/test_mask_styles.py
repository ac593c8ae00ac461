"""Selecting a trained run's mask style with `outline=`."""

import pytest

from dermprep.model import load
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.conftest import small_store as small_store
from tests.model.training.helpers import train_tiny


def test_style_probabilities_are_nested(trained_run):
    rgb = generate_lesion(500, 90, 120)[0]
    tight, typical, loose = (
        load(trained_run, outline=name).predict(rgb).probabilities for name in ("tight", "typical", "loose")
    )
    assert (tight <= typical + 1e-6).all()
    assert (typical <= loose + 1e-6).all()
    assert tight.sum() < loose.sum()


def test_outline_is_refused_for_network_with_one_style(small_store):
    train_tiny(small_store, recipe="paper", width=1)
    with pytest.raises(DermprepError, match=r"one.*style.*calibrate"):
        load("run", outline="loose")
