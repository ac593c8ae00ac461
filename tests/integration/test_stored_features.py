"""Features are stored and updated like channels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.pipeline import DermprepError, feature_table, open_store
from dermprep.pipeline.building.extend import MeasurementOptions
from dermprep.pipeline.figures import write_explanation
from dermprep.pipeline.images.synthetic import generate_lesion, write_lesions
from tests.helpers import read_csv, write_file, write_prediction


@pytest.fixture
def build_annotated_store(build_store):
    write_lesions(Path("data"), 2, height=48, width=64)
    build_store()


@pytest.fixture
def build_unannotated_store(build_store):
    """Build a store of one image without a mask, and write a prediction for it to `predictions`."""
    rgb, mask = generate_lesion(0)
    write_file("data/=cmd.jpg", rgb)
    build_store()
    write_prediction("predictions", "=cmd", mask, "data/=cmd.jpg")


def clear_first_mask(build_store):
    write_file("data/masks/lesion_0000.png", np.zeros((48, 64), np.uint8))
    build_store()


def test_features_are_not_stored_by_default(build_annotated_store):
    assert "features" not in open_store("store.zarr").outputs


def test_build_reuses_features_of_feature_table(build_annotated_store, build_store, client):
    feature_table("store.zarr", client=client)
    assert build_store(features=True).built == 0


def test_changed_mask_updates_only_its_row(build_annotated_store, build_store, client, caplog):
    expected = feature_table("store.zarr", client=client).values[1]
    clear_first_mask(build_store)
    np.testing.assert_array_equal(feature_table("store.zarr", client=client).values[1], expected)
    assert "empty or tiny mask, and so no features: lesion_0000" in caplog.text


def test_csv_file_has_intuitive_features(build_annotated_store, build_store, client):
    clear_first_mask(build_store)
    table = feature_table("store.zarr", client=client)
    table.write("features.csv")
    empty_row, row = read_csv("features.csv")
    assert (list(row)[:4], len(row)) == (["id", "split", "label", "mask"], 13)
    assert empty_row["colour_asymmetry"] == ""
    assert float(row["colour_asymmetry"]) == pytest.approx(table.values[1, 1])


def test_store_without_masks_requires_predictions(build_unannotated_store, client):
    with pytest.raises(DermprepError, match="dermprep predict"):
        feature_table("store.zarr", client=client)


def test_features_of_predicted_mask_are_marked(build_unannotated_store, client):
    feature_table("store.zarr", masks="predictions", client=client).write("features.csv")
    (row,) = read_csv("features.csv")
    assert (row["id"], row["mask"]) == ("'=cmd", "predicted")
    assert float(row["structural_asymmetry"]) > 0


def test_predicted_mask_does_not_become_ground_truth(build_unannotated_store, client):
    feature_table("store.zarr", masks="predictions", client=client)
    assert open_store("store.zarr").select(masked=True) == []


def test_explanation_uses_predicted_mask(build_unannotated_store):
    write_explanation("store.zarr", "=cmd", "explanation.png", MeasurementOptions(masks="predictions"))
    assert Image.open("explanation.png").width > 1000
