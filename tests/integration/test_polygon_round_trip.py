"""Polygons from `predict` become ground truth only when they are edited."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import predict
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import read_native_mask
from tests.pipeline.provenance.helpers import unpack_trained_runs

IMAGE_COUNT = 2

pytestmark = [
    pytest.mark.parametrize("out", ["review", "data/images"]),
    pytest.mark.parametrize("mask_format", ["labelme", "coco"]),
]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    unpack_trained_runs(directory)
    return directory / "run"


@pytest.fixture(autouse=True)
def predict_polygons(isolate_working_directory, run_directory, mask_format, out):
    write_lesions(Path("data"), IMAGE_COUNT, height=48, width=64)
    predict(run_directory, "data/images", out, format=mask_format)


def move_first_vertex(out, mask_format):
    path = Path(out, "annotations.json" if mask_format == "coco" else "lesion_0000.json")
    content = json.loads(path.read_text())
    if mask_format == "coco":
        content["annotations"][0]["segmentation"][0][0] += 4
        for image in content["images"]:  # like an editor that drops unknown keys
            del image["dermprep-prediction"]
    else:
        content["shapes"][0]["points"][0][0] += 4
    path.write_text(json.dumps(content, indent=1))


def test_polygons_of_repeated_prediction_are_not_ground_truth(run_directory, build_store, mask_format, out):
    predict(run_directory, "data/images", out, format=mask_format)
    assert len(build_store(out).plan.predicted_masks) == IMAGE_COUNT


def test_edited_polygon_becomes_ground_truth(run_directory, build_store, mask_format, out):
    predict(run_directory, "data/images/lesion_0000.jpg", "png")
    build_store(out)
    move_first_vertex(out, mask_format)
    assert [row.id for row in build_store(out).plan.rows if row.has_mask] == ["lesion_0000"]
    edited = read_native_mask("store.zarr", "lesion_0000")
    predicted = np.asarray(Image.open("png/lesion_0000_segmentation.png")) > 0
    assert (edited & predicted).sum() > 0.9 * (edited | predicted).sum()


def test_edited_polygon_is_not_overwritten(run_directory, mask_format, out):
    move_first_vertex(out, mask_format)
    with pytest.raises(DermprepError, match="edited since"):
        predict(run_directory, "data/images", out, format=mask_format)
