import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate, predict
from dermprep.pipeline import DermprepError, feature_table
from tests.helpers import read_csv, strip_metadata, write_file, write_zip
from tests.model.evaluation.helpers import generate_truth, write_masks, write_masks_of_two_models


@pytest.fixture
def unusable_masks():
    """A mask directory in which x0 is missing, x1 is corrupt and x2 is transposed."""
    write_masks()
    Path("masks/x0.png").unlink()
    write_file("masks/x1.png", b"")
    write_file("masks/x2.png", generate_truth(2).T)
    return "masks"


@pytest.mark.parametrize(
    ("pattern", "transform"),
    [
        ("masks/x{}.png", lambda mask: mask.astype(np.uint8)),
        ("masks/X{}_pred.bmp", np.copy),
        ("masks/x{0}/x{0}_seg.tif", lambda mask: mask.astype(np.float32)),
        ("masks/x{}_segmentation.png", lambda mask: mask.repeat(2, 0).repeat(2, 1)),
    ],
)
def test_common_file_names_and_encodings_are_read(patient_store, pattern, transform):
    summary = evaluate(write_zip(Path(write_masks(pattern, transform)), "masks.zip"), patient_store).summary
    assert (summary["jaccard"], summary["hd95"], summary["missing"], summary["patients"]) == (1, 0, 0, 4)


def test_square_masks_beside_their_images_are_resized(patient_store):
    shutil.copytree(patient_store.parent / "data", "data")
    write_masks("data/x{}_mask.png", lambda mask: np.asarray(Image.fromarray(mask).resize((56, 56))))
    summary = evaluate("data", patient_store).summary
    assert 0.9 < summary["jaccard"] < 1
    assert "resized to their images (8)" in summary["notes"][0]


def test_masks_are_scored_at_store_size(patient_store):
    summary = evaluate(write_masks(), patient_store, native=False).summary
    assert (summary["scored_at"], summary["jaccard"]) == ("32x32", 1)


def test_unusable_masks_are_scored_as_empty(patient_store, unusable_masks, run_cli):
    summary = json.loads(run_cli("evaluate", unusable_masks, "--store", patient_store, "--json").stdout)
    assert (summary["images"], summary["missing"], summary["jaccard"], summary["hd95"]) == (8, 3, 5 / 8, 3 * 80 / 8)


def test_table_has_error_of_unusable_masks(patient_store, unusable_masks):
    evaluate(unusable_masks, patient_store, out="scores.csv")
    assert [bool(row["problem"]) for row in read_csv("scores.csv")] == [True] * 3 + [False] * 5


def test_command_prints_error_of_missing_mask(patient_store, unusable_masks, run_cli):
    assert "x0 (there is no file)" in run_cli("evaluate", unusable_masks, "--store", patient_store).stdout


def test_inverted_masks_are_rejected(patient_store):
    with pytest.raises(DermprepError, match="`lesion='dark'`"):
        evaluate(write_masks(transform=np.logical_not), patient_store)


def test_inverted_masks_are_read_with_lesion_dark(patient_store):
    assert evaluate(write_masks(transform=np.logical_not), patient_store, lesion="dark").summary["jaccard"] == 1


def test_directory_without_matching_file_name_is_rejected(patient_store):
    with pytest.raises(DermprepError, match="named after an image"):
        evaluate(write_masks("masks/y{}.png"), patient_store)


def test_conflicting_masks_of_one_image_are_rejected(patient_store):
    write_file("masks/x3_pred.png", generate_truth(4))
    with pytest.raises(DermprepError, match="x3 has several masks"):
        evaluate(write_masks(), patient_store)


def test_prediction_from_another_image_is_reported(clinics):
    predict(clinics / "run", clinics / "internal", "masks")
    shutil.copy("masks/smith0_segmentation.png", "masks/smith4_segmentation.png")
    summary = evaluate("masks", clinics / "internal.zarr", keep_patients=True, lesion="bright").summary
    assert "predicted from another file" in summary["notes"][0]


def test_edited_prediction_is_reported(clinics):
    predict(clinics / "run", clinics / "internal", "masks")
    write_file("masks/smith4_segmentation.png", np.roll(generate_truth(4), 1))
    assert "edited after `predict` (1): smith4" in evaluate("masks", clinics / "internal.zarr").summary["notes"][0]


@pytest.mark.parametrize("provenance_source", ["tags", "directory log", "user log"])
def test_masks_of_two_models_are_rejected(clinics, monkeypatch, tmp_path, provenance_source):
    write_masks_of_two_models(clinics)
    if provenance_source != "tags":
        for path in Path("masks").glob("*.png"):
            strip_metadata(path)
    if provenance_source != "directory log":
        Path("masks/.dermprep-provenance").unlink()
    if provenance_source != "user log":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other user"))
    with pytest.raises(DermprepError, match=r"1 from model first.*1 from model second"):
        evaluate("masks", clinics / "internal.zarr")


def test_masks_of_two_models_are_rejected_by_feature_table(clinics):
    write_masks_of_two_models(clinics)
    with pytest.raises(DermprepError, match="several models"):
        feature_table(clinics / "internal.zarr", masks="masks")


def test_predictions_mixed_with_masks_of_other_tool_are_rejected(clinics):
    write_masks_of_two_models(clinics)
    Path("masks/smith4_segmentation.png").unlink()
    write_file("masks/smith4.png", generate_truth(4))
    with pytest.raises(DermprepError, match="1 from another tool"):
        evaluate("masks", clinics / "internal.zarr")
