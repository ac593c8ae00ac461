"""Each annotation format gives the masks that its tool draws, and invalid annotations fail their images."""

import base64
import json

import numpy as np
import pytest
from pycocotools import mask as coco

from dermprep.pipeline import DermprepError
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.rle import RunLengthMask
from tests.helpers import encode_image, encode_with_orientation, write_file
from tests.pipeline.datasets.annotations.helpers import (
    HEIGHT,
    HOLE,
    IN_HOLE,
    IN_SQUARE,
    LEFT,
    RIGHT,
    SQUARE,
    WIDTH,
    create_polygon,
    draw_with_pillow,
    draw_with_pycocotools,
    flatten_points,
    write_coco,
    write_image,
    write_labelme,
)
from tests.pipeline.datasets.helpers import get_mask_counts, load_masks, plan_source

RGB, MASK = generate_lesion(5, HEIGHT, WIDTH)


def test_labelme_polygons_form_one_mask():
    write_labelme("a", ("lesion", "polygon", LEFT), ("Lesion", "polygon", RIGHT), ("ruler", "line", RIGHT[:2]))
    assert np.array_equal(load_masks()["a"], draw_with_pillow(LEFT, RIGHT))


def test_labelme_circle_and_separate_rectangle_are_drawn():
    write_labelme("a", ("lesion", "circle", [[30, 20], [36, 28]]), ("lesion", "rectangle", [[9, 9], [0, 0]]))
    assert load_masks()["a"].sum() == pytest.approx(100 + np.pi * 10.5**2, rel=0.02)


def test_labelme_mask_patch_is_pasted_at_its_origin():
    patch = base64.b64encode(encode_image(np.ones((3, 4), np.uint8))).decode()
    write_labelme("a", ("lesion", "mask", [[10, 20], [13, 22]], patch))
    mask = load_masks()["a"]
    assert mask[20:23, 10:14].sum() == mask.sum() == 12


def test_labelme_file_may_have_a_byte_order_mark():
    write_labelme("a", ("lesion", "polygon", LEFT), encoding="utf-8-sig")
    assert np.array_equal(load_masks()["a"], draw_with_pillow(LEFT))


@pytest.mark.parametrize(
    ("shapes", "has_hole"),
    [
        ([("lesion", "polygon", SQUARE), ("_background_", "polygon", HOLE)], True),
        ([("lesion", "polygon", SQUARE), ("_background_", "rectangle", HOLE[::2])], True),
        ([("_background_", "polygon", HOLE), ("lesion", "polygon", SQUARE)], False),
        ([("__ignore__", "polygon", HOLE), ("lesion", "polygon", SQUARE)], True),
    ],
)
def test_labelme_background_and_ignore_shapes_erase_pixels(shapes, has_hole):
    write_labelme("a", *shapes)
    mask = load_masks()["a"]
    assert (mask[IN_SQUARE], mask[IN_HOLE]) == (True, not has_hole)


@pytest.mark.parametrize("label", ["lesion", "mole"])
def test_labelme_rectangle_alone_is_not_a_mask(label):
    write_labelme("a", ("lesion", "polygon", SQUARE))
    write_labelme("b", (label, "rectangle", SQUARE[::2]))
    assert get_mask_counts(plan_source()) == [1, 0]


def test_labelme_bounding_box_is_not_drawn():
    write_labelme("a", ("lesion", "polygon", HOLE), ("lesion", "rectangle", SQUARE[::2]))
    assert not load_masks()["a"][IN_SQUARE]


@pytest.mark.parametrize(("fields", "expected"), [({}, 0), ({"checked": True}, 1), ({"flags": {"verified": True}}, 1)])
def test_labelme_file_without_shape_has_a_mask_only_if_checked(fields, expected):
    write_labelme("a", **fields)
    assert get_mask_counts(plan_source()) == [expected]


@pytest.mark.parametrize("unannotated", ["skip", "empty"])
def test_labelme_classification_project_has_no_masks(unannotated):
    write_labelme("a", flags={"melanoma": True})
    assert load_masks(unannotated=unannotated) == {"a": None}


def test_labelme_coordinates_refer_to_exif_transposed_image():
    polygon = [[0, 0], [63, 0], [63, 47], [20, 47], [20, 30], [0, 30]]  # polarity inference would invert it
    write_labelme("a", ("lesion", "polygon", polygon))
    write_file("data/a.jpg", encode_with_orientation(RGB, 3, "JPEG"))
    assert np.array_equal(load_masks()["a"], draw_with_pillow(polygon))


def test_coco_polygons_form_one_mask():
    write_coco({"a": [("lesion", [flatten_points(LEFT), [1, 1, 2, 2]]), create_polygon(RIGHT)]})
    assert np.array_equal(load_masks()["a"], draw_with_pycocotools(LEFT, RIGHT))


@pytest.mark.parametrize(
    "counts",
    [
        coco.encode(np.asfortranarray(MASK, np.uint8))["counts"].decode(),
        np.diff([0, *RunLengthMask.from_array(MASK.T).edges, MASK.size]).tolist(),
    ],
    ids=["compressed", "uncompressed"],
)
def test_coco_rle_is_decoded(counts):
    write_coco({"a": [("lesion", {"size": [HEIGHT, WIDTH], "counts": counts})]})
    assert np.array_equal(load_masks()["a"], MASK)


@pytest.mark.parametrize("counts", ["55", "ooooo0" * 3])
def test_coco_compressed_rle_of_wrong_length_is_refused(counts):
    write_coco({"a": [("lesion", {"size": [HEIGHT, WIDTH], "counts": counts})]})
    with pytest.raises(InvalidImageError, match="cannot be drawn"):
        load_masks()


def test_coco_ignore_class_is_not_lesion():
    write_coco({"a": [create_polygon(HOLE, "ignore"), create_polygon(SQUARE)]})
    mask = load_masks()["a"]
    assert (mask[IN_SQUARE], mask[IN_HOLE]) == (True, False)


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[1, 2, 3, 4, 5, 6, 7]], "it has 7 coordinates"),
        ([[1, 2, 3, 4, 5, float("nan")]], "not a number"),
        ([[1, 2, 3, 4, 5, 1e12]], "far outside"),
        ([[1, 2] * 100_001], "over the limit of 100,000"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "covers 10 pixels"),
        ({"size": [9, 9], "counts": "a"}, "its RLE is for 9x9"),
        ({"counts": "a"}, "it has no 'size'"),
    ],
)
def test_invalid_coco_annotation_fails_only_its_image(segmentation, message):
    write_coco({"a": [create_polygon(LEFT)], "b": [("lesion", segmentation)], "c": [create_polygon(LEFT)]})
    failed = plan_source().failed
    assert list(failed) == ["b"]
    assert failed["b"].startswith("a.json, annotation 101: ")
    assert message in failed["b"]


def write_yolo(**labels):
    for name, content in labels.items():
        write_image(f"data/images/val/{name}.jpg")
        write_file(f"data/labels/val/{name}.txt", content)
    write_file("data/data.yaml", "names:\n  0: ruler\n  1: mole\n")


def test_yolo_gives_polygon_masks_and_empty_masks_but_no_box_masks():
    points = [[8, 6], [32, 6], [32, 36], [8, 36]]
    polygon = " ".join(map(str, flatten_points(np.divide(points, [WIDTH, HEIGHT]))))
    write_yolo(a=f"1 {polygon}\r\n0 0.9 0.9 1 0.9 1 1\r\n", empty="", box="1 .5 .5 .2 .2")
    expected = {"val/a": draw_with_pillow(points), "val/empty": draw_with_pillow(), "val/box": None}
    np.testing.assert_equal(load_masks(lesion="mole", unannotated="empty"), expected)


def test_invalid_yolo_line_fails_only_its_image():
    write_yolo(a="1 0 0 1 0 1 1", b="\n1 8 6 32 6 9 9")
    failed = plan_source().failed
    assert list(failed) == ["val/b"]
    assert "labels/val/b.txt, line 2" in failed["val/b"]


def test_empty_yolo_file_gives_no_mask():
    write_yolo(a="")
    assert get_mask_counts(plan_source()) == [0]


@pytest.fixture
def label_studio_png_export():
    write_image("data/images/a b.jpg")
    write_image("data/images/c.jpg", 1)
    for index, points in enumerate([LEFT, RIGHT]):
        write_file(f"data/export/task-7-annotation-3-by-1-tag-Skin lesion-{index}.png", draw_with_pillow(points))


def test_label_studio_png_export_requires_json_export(label_studio_png_export):
    with pytest.raises(DermprepError, match="Export the project as JSON too"):
        plan_source()


def test_label_studio_layers_form_one_mask_and_submitted_task_is_empty(label_studio_png_export):
    brush = {"type": "brushlabels", "value": {"rle": [0], "brushlabels": ["Skin lesion"]}}
    tasks = [
        {"id": 7, "data": {"image": "/data/upload/2/0a1b2c3d-a%20b.jpg"}, "annotations": [{"result": [brush]}]},
        {"id": 8, "data": {"image": "/data/local-files/?d=x/c.jpg"}, "annotations": [{"id": 4, "result": []}]},
    ]
    write_file("data/project.json", json.dumps(tasks))
    np.testing.assert_equal(load_masks(), {"a b": draw_with_pillow(LEFT, RIGHT), "c": draw_with_pillow()})
