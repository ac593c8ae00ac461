"""Outputs of release 0.4.0 are still recognized. fixtures/write_legacy_outputs.py describes them."""

import json
import shutil
from pathlib import Path

import pytest

from dermprep.model import evaluate, predict
from dermprep.pipeline import DermprepError, correct, open_store
from dermprep.pipeline.provenance.outputs import OutputDirectory
from tests.helpers import read_csv, strip_metadata, write_file
from tests.pipeline.provenance.helpers import FIXTURES, unpack_trained_runs

MASK_FORMATS = ("png", "labelme", "coco")


@pytest.fixture(autouse=True)
def unpack_legacy_outputs(isolate_working_directory):
    unpack_trained_runs()
    shutil.unpack_archive(FIXTURES / "legacy_outputs.zip")


def build_masked_rows(build_store, source):
    build_store(source, "new.zarr")
    return open_store("new.zarr").select(masked=True)


@pytest.mark.parametrize("name", ["lesion", "skin"])
def test_tag_alone_identifies_prediction(build_store, name):
    shutil.copy(f"0.4.0/png/{name}_segmentation.png", "0.4.0/images")
    assert build_masked_rows(build_store, "0.4.0/images") == []


@pytest.mark.parametrize("name", ["lesion", "skin"])
def test_directory_log_alone_identifies_png_prediction(build_store, name):
    shutil.copytree("0.4.0/images", "0.4.0/png", dirs_exist_ok=True)
    strip_metadata(f"0.4.0/png/{name}_segmentation.png")
    assert build_masked_rows(build_store, "0.4.0/png") == []


@pytest.mark.parametrize("mask_format", ["labelme", "coco"])
def test_directory_log_alone_identifies_polygon_prediction(build_store, mask_format):
    for path in Path("0.4.0", mask_format).glob("*.json"):
        path.write_text(path.read_text().replace("dermprep-prediction", "unknown"))
    assert build_masked_rows(build_store, f"0.4.0/{mask_format}") == []


def test_user_log_alone_identifies_prediction(build_store, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("0.4.0/state").resolve()))
    strip_metadata("0.4.0/png/lesion_segmentation.png", "0.4.0/images/lesion_mask.png")
    assert build_masked_rows(build_store, "0.4.0/images") == []


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
def test_predict_runs_again(mask_format):
    result = predict("run", "0.4.0/images", f"0.4.0/{mask_format}", format=mask_format, overlays=True)
    assert result.written == ["lesion", "skin"]


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
def test_predict_merges_table(mask_format):
    predict("run", "source/2.jpg", f"0.4.0/{mask_format}", format=mask_format)
    assert [row["id"] for row in read_csv(f"0.4.0/{mask_format}/predictions.csv")] == ["2", "lesion", "skin"]


def test_predict_merges_coco_file():
    predict("run", "source/2.jpg", "0.4.0/coco", format="coco")
    images = json.loads(Path("0.4.0/coco/annotations.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["2.jpg", "lesion.jpg", "skin.png"]


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
def test_predict_refuses_another_model(mask_format):
    with pytest.raises(DermprepError, match="another model"):
        predict("folds", "source/2.jpg", f"0.4.0/{mask_format}", format=mask_format)


def test_predict_refuses_another_image_with_the_same_id():
    with pytest.raises(DermprepError, match="same id"):
        predict("run", shutil.copy("source/2.jpg", "lesion.jpg"), "0.4.0/png")


def test_overwrite_deletes_masks_and_overlays_of_another_model():
    predict("folds", "source/2.jpg", "0.4.0/png", overwrite=True)
    assert [path.name for path in Path("0.4.0/png").glob("*.png")] == ["2_segmentation.png"]


def test_corrected_image_with_unrecorded_input_is_kept_by_default():
    with pytest.raises(DermprepError, match="`overwrite=True`"):
        correct("0.4.0/images", "0.4.0/corrected")


def test_corrected_image_is_replaced_with_overwrite():
    assert correct("0.4.0/images", "0.4.0/corrected", overwrite=True).written == ["lesion", "skin"]


def test_unmodified_table_is_replaced():
    assert evaluate("run", "store.zarr", out="0.4.0/scores.csv").summary["table"] == "0.4.0/scores.csv"


def test_modified_table_is_kept():
    write_file("0.4.0/scores.csv", "edited")
    with pytest.raises(DermprepError, match="edited since"):
        evaluate("run", "store.zarr", out="0.4.0/scores.csv")


def test_demo_marker_is_read_as_record():
    write_file("demo/.dermprep-demo", "")
    assert OutputDirectory("demo", "demo").history
