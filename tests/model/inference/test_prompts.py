"""`predict` with `boxes`, into a directory that holds the masks of the images a and b."""

from pathlib import Path

import pytest

from dermprep.model import evaluate, predict
from dermprep.model.inference.segmenter import Segmenter
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.frame import Box
from tests.helpers import read_csv, read_tree, write_file, write_pair

FORMATS = ("png", "labelme", "coco")
BOX = Box(top=5, left=10, bottom=20, right=30)


@pytest.fixture(autouse=True)
def write_inputs(isolate_working_directory):
    write_pair("images/a.jpg", None, 200)
    write_pair("images/b.jpg", None, 201)
    write_file("boxes.csv", "id,x_min,y_min,x_max,y_max\na,10,5,30,20")


@pytest.fixture
def predict_prompts(trained_run, monkeypatch):
    """Return a function that calls `predict`, and returns the boxes that the segmenter received, by file name."""
    prompts = {}
    predict_sources = Segmenter.predict_sources

    def record_boxes(segmenter, images, boxes):
        prompts.update(zip((image.files["image_file"].name for image in images), map(list, boxes), strict=True))
        return predict_sources(segmenter, images, boxes)

    def predict_prompts(**options):
        prompts.clear()
        predict(trained_run, "images", "out", **options)
        return dict(prompts)

    monkeypatch.setattr(Segmenter, "predict_sources", record_boxes)
    return predict_prompts


def test_new_image_without_box_is_segmented_without_prompt(predict_prompts):
    assert predict_prompts(boxes="boxes.csv") == {"a.jpg": [BOX], "b.jpg": []}


@pytest.mark.parametrize("mask_format", FORMATS)
def test_rerun_segments_only_images_with_box(predict_prompts, mask_format):
    predict_prompts(format=mask_format)
    assert predict_prompts(format=mask_format, boxes="boxes.csv") == {"a.jpg": [BOX]}
    assert {row["id"]: row["boxes"] for row in read_csv("out/predictions.csv")} == {"a": "10 5 30 20", "b": ""}


@pytest.mark.parametrize("mask_format", FORMATS)
def test_rerun_without_boxes_reuses_prompts(predict_prompts, mask_format):
    predict_prompts(format=mask_format, boxes="boxes.csv")
    assert predict_prompts(format=mask_format) == {"a.jpg": [BOX], "b.jpg": []}


def test_overwrite_discards_prompts_with_warning(predict_prompts, caplog):
    predict_prompts(boxes="boxes.csv")
    assert predict_prompts(overwrite=True) == {"a.jpg": [], "b.jpg": []}
    assert "discards the box prompts of a" in caplog.text


def test_deleted_mask_loses_its_prompt(predict_prompts):
    predict_prompts(boxes="boxes.csv")
    Path("out/a_segmentation.png").unlink()
    assert predict_prompts()["a.jpg"] == []


def test_edited_mask_without_box_is_kept(predict_prompts):
    predict_prompts()
    write_pair("unused.jpg", "out/b_segmentation.png", 5)
    assert list(predict_prompts(boxes="boxes.csv")) == ["a.jpg"]


@pytest.mark.parametrize(
    ("change_inputs", "message"),
    [
        (lambda: write_pair("unused.jpg", "out/a_segmentation.png", 5), "edited since"),
        (lambda: write_pair("images/b.jpg", None, 5), "same id"),
        (lambda: write_file("boxes.csv", "id,x1,y1,x2,y2\na,1,1,9,9\nb,1,1,99,9"), "not inside b"),
    ],
)
def test_refusal_changes_nothing(predict_prompts, change_inputs, message):
    predict_prompts()
    change_inputs()
    before = read_tree("out")
    with pytest.raises(DermprepError, match=message):
        predict_prompts(boxes="boxes.csv")
    assert read_tree("out") == before


def test_rerun_in_another_format_is_refused(predict_prompts):
    predict_prompts(format="coco")
    with pytest.raises(DermprepError, match="Pass `format='coco'`"):
        predict_prompts(boxes="boxes.csv")


def test_existing_overlay_shows_prompted_mask(predict_prompts, trained_run):
    predict_prompts(overlays=True)
    predict_prompts(boxes="boxes.csv")
    predict(trained_run, "images", "expected", boxes="boxes.csv", overlays=True)
    assert Path("out/a_overlay.png").read_bytes() == Path("expected/a_overlay.png").read_bytes()


def test_unreadable_image_with_box_fails_alone(trained_run):
    write_file("images/a.jpg", "not an image")
    result = predict(trained_run, "images", "out", boxes="boxes.csv")
    assert (list(result.failed), result.written) == (["a"], ["b"])


def test_evaluate_names_prompted_masks(predict_prompts, build_store):
    for name, seed in (("a", 200), ("b", 201)):
        write_pair(f"data/images/{name}.jpg", f"data/masks/{name}.png", seed)
    predict_prompts(boxes="boxes.csv")
    notes = evaluate("out", build_store().store, "all", out="scores.csv").summary["notes"]
    assert "Masks that had a box prompt (1): a." in notes
