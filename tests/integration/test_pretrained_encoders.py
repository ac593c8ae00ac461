"""Training with a timm encoder whose weights come from a file or from the hub."""

import os
from pathlib import Path

import pytest

from dermprep.model import evaluate, train
from dermprep.pipeline import DermprepError
from tests.helpers import corrupt_file, write_tiny_encoder
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.conftest import small_store as small_store
from tests.model.training.helpers import ONE_EPOCH


@pytest.mark.parametrize(
    ("encoder", "channels"), [("test_vit", "all"), ("test_convnext", "gray"), ("test_resnet", "rgb")]
)
def test_run_loads_without_encoder_weights_file(small_store, encoder, channels):
    options = write_tiny_encoder(encoder)
    train(small_store, "run", channels=channels, **options, **ONE_EPOCH)
    os.remove(options["weights"])
    assert evaluate("run", small_store).summary["images"] == 2


def test_rgb_is_standardized_as_in_pretraining(small_store):
    scaling = train(small_store, "run", **write_tiny_encoder(), **ONE_EPOCH).runs[0].configuration.scaling
    assert scaling.mean[:3] == scaling.std[:3] == (0.5, 0.5, 0.5)


def test_corrupt_encoder_weights_are_refused(small_store):
    options = write_tiny_encoder()
    corrupt_file(options["weights"])
    with pytest.raises(DermprepError, match=f"{options['weights']} is damaged"):
        train(small_store, "run", **options, **ONE_EPOCH)


def test_offline_hub_error_names_alternatives(small_store):
    with pytest.raises(DermprepError, match=r"Cannot download.*`weights=`.*`recipe='scratch'`"):
        train(small_store, "run", encoder="test_resnet.r160_in1k", device="cpu")
    assert not Path("run/run.json").exists()
