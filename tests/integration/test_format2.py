"""The files of release 0.2.0 give their recorded results. See tests/fixtures/write_format2.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import apply_classifier, predict, train
from tests.helpers import read_csv


@pytest.fixture(autouse=True)
def unpack_archives(isolate_working_directory):
    for name in ("format1.zip", "format2.zip"):
        shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / name)


def read_losses(run):
    return [float(row["loss"]) for row in read_csv(f"{run}/log.csv")]


def test_run_predicts_recorded_masks():
    image_ids = predict("0.2.0/run", "source", "masks").written
    assert image_ids
    for image_id in image_ids:
        expected, actual = (
            np.asarray(Image.open(f"{directory}/{image_id}_segmentation.png")) for directory in ("0.2.0/masks", "masks")
        )
        assert np.count_nonzero(expected != actual) <= 2  # rounding differs between processors


def test_classifier_gives_recorded_scores_for_new_masks_of_its_run(client):
    predict("0.2.0/run", "source", "masks")
    apply_classifier(
        "0.2.0/classifier", "actual.csv", store="store.zarr", masks="masks", source="source/list.csv", client=client
    )
    for expected_row, row in zip(read_csv("0.2.0/scores.csv"), read_csv("actual.csv"), strict=True):
        assert float(row.pop("score")) == pytest.approx(float(expected_row.pop("score")), abs=0.02)
        assert expected_row.items() <= row.items()


def test_interrupted_run_resumes_to_losses_of_uninterrupted_run():
    train("store.zarr", "0.2.0/interrupted", resume=True, device="cpu")
    assert read_losses("0.2.0/interrupted") == pytest.approx(read_losses("0.2.0/uninterrupted"), abs=0.02)
