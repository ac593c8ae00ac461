"""A simple prediction, such as an empty mask, is distinguished from an annotator's by its image and its timestamp."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dermprep.model import Prediction, predict
from dermprep.pipeline import open_store
from dermprep.pipeline.masks.rle import RunLengthMask
from tests.helpers import strip_metadata, write_file, write_pair
from tests.pipeline.provenance.helpers import unpack_trained_runs

EMPTY_MASK = np.zeros((48, 64), bool)
SQUARE_MASK = np.pad(np.ones((6, 6), bool), [(21, 21), (29, 29)])


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    unpack_trained_runs(directory)
    return directory / "run"


@pytest.fixture
def predict_mask(run_directory, monkeypatch):
    """Return a function that runs `predict` on data/a.jpg, with a model that outputs `mask`."""
    write_pair("data/a.jpg", None, 0)
    write_pair("data/b.jpg", None, 1)

    def predict_mask(mask, mask_format="png"):
        monkeypatch.setattr(Prediction, "rle_mask", RunLengthMask.from_array(mask))
        predict(run_directory, "data/a.jpg", "out", format=mask_format)

    return predict_mask


def build_masked_ids(build_store, source):
    build_store(source)
    return [row.id for row in open_store("store.zarr").rows if row.has_mask]


@pytest.mark.parametrize("log", ["directory", "user"])
@pytest.mark.parametrize("mask", [EMPTY_MASK, SQUARE_MASK], ids=["empty", "square"])
@pytest.mark.parametrize("mask_format", ["png", "labelme", "coco"])
def test_prediction_without_tag_is_not_ground_truth(
    build_store, predict_mask, monkeypatch, tmp_path, mask_format, mask, log
):
    predict_mask(mask, mask_format)
    shutil.copy("data/a.jpg", "out")
    for path in Path("out").glob("*.png"):
        strip_metadata(path)
    for path in Path("out").glob("*.json"):
        path.write_text(path.read_text().replace("dermprep-prediction", "unknown"))
    if log == "user":
        Path("out/.dermprep-provenance").unlink()
    else:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other user"))
    assert build_masked_ids(build_store, "out") == []


def test_annotators_empty_mask_for_another_image_is_ground_truth(build_store, predict_mask):
    predict_mask(EMPTY_MASK)
    write_file("data/b_mask.png", EMPTY_MASK)
    assert build_masked_ids(build_store, "data") == ["b"]


def test_annotators_empty_mask_that_predates_prediction_is_ground_truth(build_store, predict_mask):
    os.utime(write_file("data/a_mask.png", EMPTY_MASK), (1e9, 1e9))
    predict_mask(EMPTY_MASK)
    assert build_masked_ids(build_store, "data") == ["a"]


def test_empty_mask_of_another_size_is_ground_truth(build_store, predict_mask):
    predict_mask(EMPTY_MASK)
    write_file("data/a_mask.png", EMPTY_MASK[::2, ::2])
    assert build_masked_ids(build_store, "data") == ["a"]


@pytest.mark.parametrize("text", ["_segmentation", '"a"'], ids=["file name", "image id"])
def test_user_log_omits_image_name(predict_mask, text):
    predict_mask(EMPTY_MASK)
    log = Path(os.environ["XDG_STATE_HOME"], "dermprep/predictions").read_text()
    assert text not in log


def test_import_does_not_load_numpy():
    """`prep status` imports the module."""
    code = "import sys, dermprep.pipeline.predicted_masks; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
