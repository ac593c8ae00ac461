"""Which files are annotations, which images they belong to, and which images get a mask."""

import numpy as np
import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets.annotations import collector
from tests.helpers import write_file
from tests.pipeline.datasets.annotations.helpers import (
    LEFT,
    RIGHT,
    create_polygon,
    draw_with_pycocotools,
    write_coco,
    write_image,
    write_labelme,
)
from tests.pipeline.datasets.helpers import get_mask_counts, load_masks, plan_source

POLYGON = create_polygon(LEFT)
BOX = ("lesion", [[]])


@pytest.mark.parametrize(("option", "expected"), [(None, [1, 0]), ("skip", [1, 0]), ("empty", [1, 1])])
def test_unannotated_option_applies_to_coco_image_without_shape(option, expected):
    write_coco({"a": [POLYGON], "b": []})
    assert get_mask_counts(plan_source(unannotated=option)) == expected


def test_unannotated_empty_applies_only_to_listed_images():
    write_labelme("listed")
    write_image("data/unlisted.jpg")
    np.testing.assert_equal(load_masks(unannotated="empty"), {"listed": np.zeros((48, 64), bool), "unlisted": None})


def test_annotation_files_are_not_reported_as_ignored():
    write_labelme("a", ("lesion", "polygon", LEFT))
    write_labelme("b")
    assert plan_source(unannotated="empty").ignored == {}


def test_image_with_only_a_box_has_no_mask_and_is_reported():
    write_coco({"a": [POLYGON], "box": [BOX], "empty": []}, "data/annotations/all.json", "data/images")
    planned = plan_source(unannotated="empty")
    assert get_mask_counts(planned) == [1, 0, 1]
    assert "boxes alone" in planned.notes[-1]


@pytest.mark.parametrize("unannotated", ["skip", "empty"])
def test_detection_project_has_no_masks(unannotated):
    write_coco({"a": [BOX], "b": []})
    assert load_masks(unannotated=unannotated) == {"a": None, "b": None}


def test_unrelated_text_and_json_files_are_not_annotations():
    write_image("data/a.jpg")
    write_file("data/a.txt", "2 cm, left arm")
    write_file("data/a.json", '{"camera": "x"}')
    assert load_masks() == {"a": None}


def test_paths_through_other_directories_match_by_file_name():
    write_coco({"a": [POLYGON], "b": [POLYGON]}, directory="data/batch1", path_template="../raw/{}.jpg")
    assert get_mask_counts(plan_source()) == [1, 1]


def test_image_beside_annotation_file_is_preferred():
    for split, points in (("train", LEFT), ("valid", RIGHT)):
        write_coco({"a": [create_polygon(points)]}, f"data/{split}/_annotations.coco.json", f"data/{split}")
    expected = {"train/a": draw_with_pycocotools(LEFT), "valid/a": draw_with_pycocotools(RIGHT)}
    np.testing.assert_equal(load_masks(), expected)


def test_json_file_names_give_splits():
    write_coco({"a": [POLYGON]}, "data/instances_train.json")
    write_coco({"b": [POLYGON]}, "data/instances_val.json")
    assert [row.split for row in plan_source().rows] == ["train", "validation"]


def test_oversized_json_file_is_refused(monkeypatch):
    write_coco({"a": [POLYGON]})
    monkeypatch.setattr(collector, "MAX_JSON_BYTES", 99)
    with pytest.raises(DermprepError, match="over the limit"):
        plan_source()
