"""Several calls of `predict` or `prep correct` into one directory."""

from pathlib import Path

import pytest

from dermprep.model import predict
from dermprep.model.gallery import parse_gallery
from dermprep.pipeline import DermprepError, correct
from tests.helpers import read_csv, read_tree, write_file, write_pair

FORMATS = ("png", "labelme", "coco")
OTHER_MODEL_OPTIONS = {"outline": "loose"}


@pytest.fixture(autouse=True)
def write_source_images(isolate_working_directory):
    for seed, name in enumerate(["first/=a", "first/b", "second/c", "visit/b"]):
        write_pair(f"{name}.jpg", None, 200 + seed)


def read_ids():
    return [row["id"] for row in read_csv("out/predictions.csv")]


def read_cards(section):
    return parse_gallery(Path("out/review.html").read_bytes()).get(section, [])


def list_visible_files():
    return sorted(path.name for path in Path("out").glob("[!.]*"))


@pytest.mark.parametrize("mask_format", FORMATS)
def test_table_merges_calls_without_duplicates(trained_run, mask_format):
    for source in ("first", "second", "first"):
        predict(trained_run, source, "out", format=mask_format)
    assert read_ids() == ["'=a", "b", "c"]


def test_gallery_keeps_thumbnails_of_earlier_call(trained_run):
    predict(trained_run, "first", "out")
    predict(trained_run, "second", "out")
    assert {card.title: len(card.images) for card in read_cards("Masks")} == {"=a": 1, "b": 1, "c": 1}


def test_gallery_keeps_failure_until_image_succeeds(trained_run):
    write_file("first/d.jpg", "not an image")
    predict(trained_run, "first", "out")
    predict(trained_run, "second", "out")
    failed_before = [card.title for card in read_cards("Failed")]
    write_pair("first/d.jpg", None, 9)
    predict(trained_run, "first/d.jpg", "out")
    assert (failed_before, read_cards("Failed")) == (["d"], [])


def test_row_of_deleted_mask_is_dropped(trained_run):
    predict(trained_run, "first", "out")
    Path("out/b_segmentation.png").unlink()
    predict(trained_run, "second", "out")
    assert read_ids() == ["'=a", "c"]


@pytest.mark.parametrize("second_format", FORMATS)
@pytest.mark.parametrize("first_format", FORMATS)
def test_other_image_with_same_id_changes_nothing(trained_run, first_format, second_format):
    predict(trained_run, "first", "out", format=first_format)
    before = read_tree("out")
    with pytest.raises(DermprepError, match="Nothing was written"):
        predict(trained_run, "visit", "out", format=second_format)
    assert read_tree("out") == before


@pytest.mark.parametrize("mask_format", FORMATS)
def test_other_model_changes_nothing(trained_run, mask_format):
    predict(trained_run, "first", "out", format=mask_format)
    before = read_tree("out")
    with pytest.raises(DermprepError, match="another model"):
        predict(trained_run, "second", "out", **OTHER_MODEL_OPTIONS)
    assert read_tree("out") == before


def test_other_model_is_accepted_after_outputs_are_deleted(trained_run):
    predict(trained_run, "first", "out")
    for name in list_visible_files():
        Path("out", name).unlink()
    assert predict(trained_run, "second", "out", **OTHER_MODEL_OPTIONS).written == ["c"]


def test_overwrite_deletes_outputs_of_other_model(trained_run, run_cli):
    predict(trained_run, "first", "out", overlays=True, **OTHER_MODEL_OPTIONS)
    run_cli("predict", trained_run, "second", "--out", "out", "--overwrite")
    assert (list_visible_files(), read_ids()) == (["c_segmentation.png", "predictions.csv", "review.html"], ["c"])


def test_overwrite_deletes_only_outputs_of_replaced_image(trained_run):
    predict(trained_run, "first", "out", overlays=True)
    predict(trained_run, "visit", "out", overwrite=True)
    assert [name for name in list_visible_files() if "overlay" in name] == ["=a_overlay.png"]


def test_overwrite_keeps_edited_mask(trained_run):
    predict(trained_run, "first", "out")
    write_pair("unused.jpg", "out/b_segmentation.png", 5)
    before = read_tree("out")
    with pytest.raises(DermprepError, match="edited since"):
        predict(trained_run, "second", "out", overwrite=True, **OTHER_MODEL_OPTIONS)
    assert read_tree("out") == before


def test_overwrite_keeps_copy_of_image(trained_run):
    predict(trained_run, "first", "out", format="labelme")
    with pytest.raises(DermprepError, match=r"b\.jpg"):
        predict(trained_run, "visit", "out", format="labelme", overwrite=True)


def test_correct_rejects_other_image_with_same_id():
    correct("first", "out")
    with pytest.raises(DermprepError, match="same id"):
        correct("visit", "out")


def test_correct_with_overwrite_deletes_stale_stages(run_cli):
    correct("first/b.jpg", "out", stages=True)
    run_cli("prep", "correct", "visit", "--out", "out", "--overwrite")
    assert list_visible_files() == ["b.png"]


def test_name_too_long_fails_only_its_image_in_correct():
    write_pair(f"second/{'A' * 250}.jpg", None, 7)
    assert correct("second", "out", stages=True).written == ["c"]


def test_same_image_is_predicted_again(trained_run):
    assert [predict(trained_run, "second/c.jpg", "out").written for _ in range(2)] == [["c"], ["c"]]


def test_user_file_with_output_name_is_not_replaced(trained_run):
    write_pair("unused.jpg", "out/c_segmentation.png", 0)
    with pytest.raises(DermprepError, match="would overwrite"):
        predict(trained_run, "second", "out")


def test_edited_table_is_not_replaced(trained_run):
    predict(trained_run, "second", "second")
    Path("second/predictions.csv").write_text("my notes")
    with pytest.raises(DermprepError, match=r"predictions\.csv"):
        predict(trained_run, "second", "second")


def test_table_in_source_directory_is_not_read_as_metadata(trained_run, build_store):
    for _ in range(2):
        predict(trained_run, "second", "second")
    assert build_store("second").plan.manifest.metadata == {}
