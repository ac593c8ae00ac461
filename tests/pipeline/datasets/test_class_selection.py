"""The `classes` option, for each format of exclusive classes."""

import json

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dermprep.pipeline import DermprepError
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.masks.spec import PREDICTION_TAG, MaskClasses
from tests.helpers import encode_image, encode_palette_image, encode_with_orientation, write_file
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
from tests.pipeline.datasets.helpers import list_data, load_class_masks, write_table
from tests.pipeline.masks.helpers import (
    MASK,
    NNUNET,
    RGB,
    STRIPE,
    VOC_PALETTE,
    WHITE_MASK,
    write_nnunet_labels,
    write_pairs,
)

INDICES = (MASK + 2 * STRIPE).astype(np.uint8)
COLORS = np.uint8([[0, 0, 0], [0, 0, 255], [255, 0, 0]])


def get_class_names(classes="all"):
    return list_data(classes=classes).spec.mask_classes.names


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        (INDICES, ("1", "2")),
        (np.dstack([INDICES] * 3), ("1", "2")),
        (encode_image(INDICES.astype(np.uint16)), ("1", "2")),
        (encode_palette_image(INDICES, VOC_PALETTE), ("1", "2")),
        (encode_palette_image(INDICES, [0] * 768), ("1", "2")),
        (np.uint8([0, 128, 255])[INDICES], ("128", "255")),
        (COLORS[INDICES], ("#0000ff", "#ff0000")),
        (np.uint8([[255, 255, 255], *COLORS[1:]])[INDICES], ("#0000ff", "#ff0000")),
        (np.uint8([[9, 9, 9, 0], [0, 0, 255, 255], [255, 0, 0, 255]])[INDICES], ("#0000ff", "#ff0000")),
    ],
    ids=["gray", "gray RGB", "16-bit", "palette", "black palette", "levels", "colors", "on white", "transparent"],
)
def test_all_selects_values_without_class_list(mask, names):
    write_pairs(a=mask)
    assert list_data(classes="all").spec.mask_classes == MaskClasses(names)
    assert np.array_equal(load_class_masks(classes="all")[0], [MASK, STRIPE])


def test_all_finds_value_that_only_one_mask_has():
    write_pairs(
        image=b"image", **{f"im{index:02}": MASK + 10 * STRIPE * (index == 67) for index in range(70)}, z=2 * MASK
    )
    assert get_class_names() == ("1", "2", "10")


def test_all_uses_colors_if_palettes_differ():
    reordered = encode_palette_image(np.uint8([0, 2, 1])[INDICES], COLORS[[0, 2, 1]].ravel().tolist())
    write_pairs(a=reordered, b=encode_palette_image(INDICES, COLORS.ravel().tolist()))
    assert np.array_equal(load_class_masks(classes="all")[0], [MASK, STRIPE])


@pytest.mark.parametrize("classes", ["all", "1", "#800000"])
def test_void_pixels_are_ignored(classes):
    write_pairs(a=encode_palette_image((MASK + 255 * STRIPE).astype(np.uint8), VOC_PALETTE))
    np.testing.assert_equal(load_class_masks(classes=classes), ([MASK], [STRIPE]))


def test_unlisted_value_is_background():
    write_pairs(a=INDICES)
    np.testing.assert_equal(load_class_masks(classes="2"), ([STRIPE], [np.zeros_like(MASK)]))


def test_values_can_be_named():
    write_pairs(a=COLORS[INDICES])
    assert get_class_names("Nécrose / sèche=red, blue") == ("Nécrose / sèche", "blue")


def test_spec_prints_classes():
    write_pairs(a=INDICES)
    assert "Mask classes (exclusive): b, a" in list_data(classes="b=2,a=1").spec.format_lines()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "1,3"}, "No mask has the value 3"),
        ({"classes": "fibrin"}, "names no classes"),
        ({"classes": "1,1"}, "twice"),
        ({"classes": "a=1,A=2"}, "twice"),
        ({"classes": "1,"}, "empty item"),
        ({"classes": "1,red"}, "mixes indices and colors"),
        ({"classes": "1", "lesion": "2"}, "mutually exclusive"),
    ],
)
def test_invalid_option_is_refused(options, message):
    write_pairs(a=INDICES)
    with pytest.raises(DermprepError, match=message):
        list_data(**options)


def test_source_without_masks_is_refused():
    write_image("data/a.jpg")
    with pytest.raises(DermprepError, match="needs masks"):
        get_class_names()


def create_binary_prediction():
    tags = PngInfo()
    tags.add_text(PREDICTION_TAG, "edited")
    return encode_image(WHITE_MASK, pnginfo=tags)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (encode_image(INDICES, "JPEG"), "smoothed or compressed"),
        (COLORS[INDICES], "has colors"),
        (create_binary_prediction(), "is a binary mask"),
    ],
    ids=["JPEG", "colors", "prediction"],
)
def test_mask_in_another_encoding_fails_by_name(mask, message):
    write_pairs(a=mask, b=INDICES)
    with pytest.raises(InvalidImageError, match=f"masks/a.png .*{message}"):
        load_class_masks(classes="1,2")


@pytest.mark.parametrize("source", ["data", "data/cases.csv"])
def test_masks_that_a_table_lists_have_classes(source):
    write_pairs(("{}.png", "drawings/first.png"), a=INDICES)
    write_table([["image", "mask"], ["a.png", "drawings/first.png"]])
    assert np.array_equal(load_class_masks(source=source, classes="all")[0], [MASK, STRIPE])


@pytest.mark.parametrize(
    "mask", [encode_image(np.rot90(INDICES).copy()), encode_with_orientation(INDICES, 6)], ids=["stored", "tagged"]
)
def test_classes_follow_exif_orientation(mask):
    write_pairs(image=encode_with_orientation(RGB, 6), a=mask)
    assert np.array_equal(load_class_masks(classes="all")[0], [MASK, STRIPE])


def test_larger_mask_is_resized():
    write_pairs(a=INDICES.repeat(2, axis=0).repeat(2, axis=1))
    assert np.array_equal(load_class_masks(classes="all")[0], [MASK, STRIPE])


def test_copies_with_swapped_classes_disagree():
    write_pairs(a=INDICES)
    write_file("data/masks/a_mask.png", np.uint8([0, 2, 1])[INDICES])
    with pytest.raises(InvalidImageError, match="disagree"):
        load_class_masks(classes="all")


def test_all_orders_listed_classes_by_index_and_keeps_their_spelling():
    write_pairs(NNUNET, a=INDICES)
    write_nnunet_labels(**{"Äußere Zone": 10, "scar/crust": 2, "Wound bed": 1, "ignore": 11})
    assert get_class_names() == ("Wound bed", "scar/crust", "Äußere Zone")


def test_unknown_class_name_is_refused():
    write_labelme("a", ("Mole", "polygon", LEFT))
    with pytest.raises(DermprepError, match=r"no class 'moles'.* some of Mole"):
        get_class_names("moles")


def test_nnunet_regions_overlap():
    write_pairs(NNUNET, a=INDICES)
    write_nnunet_labels(whole=[1, 2], core=2)
    assert list_data(classes="all").spec.mask_classes == MaskClasses(("whole", "core"), overlap=True)
    assert np.array_equal(load_class_masks(classes="all")[0], [MASK | STRIPE, STRIPE])


def test_later_labelme_shape_covers_earlier_one():
    write_labelme("a", ("class 10", "polygon", SQUARE), ("class 9", "polygon", LEFT), ("_background_", "polygon", HOLE))
    square, left, hole = map(draw_with_pillow, (SQUARE, LEFT, HOLE))
    assert np.array_equal(load_class_masks(classes="all")[0], [left & ~hole, square & ~left & ~hole])


def test_later_coco_annotation_covers_earlier_one():
    write_coco({"a": [create_polygon(SQUARE, "wound"), create_polygon(HOLE, "eschar")], "b": [create_polygon(LEFT)]})
    square, hole = map(draw_with_pycocotools, (SQUARE, HOLE))
    assert np.array_equal(load_class_masks(classes="eschar,lesion,wound")[0], [hole, hole & False, square & ~hole])


def test_image_in_which_a_class_has_only_a_box_has_no_mask():
    write_coco({"a": [create_polygon(SQUARE, "wound"), ("eschar", [])], "b": [create_polygon(LEFT, "eschar")]})
    assert [len(entry.masks) for entry in list_data(classes="all").entries] == [0, 1]


def test_yolo_classes_are_selected_by_id():
    write_image("data/images/a.jpg")
    lines = [[index, *flatten_points(np.divide(x, (WIDTH, HEIGHT)))] for index, x in enumerate((SQUARE, HOLE))]
    write_file("data/labels/a.txt", "\n".join(" ".join(map(str, line)) for line in lines))
    write_file("data/data.yaml", "names: [wound, eschar]")
    masks = load_class_masks(classes="1,0")[0]
    assert [masks[:, *pixel].tolist() for pixel in (IN_HOLE, IN_SQUARE)] == [[True, False], [False, True]]


def test_label_studio_layers_become_disjoint_classes():
    write_image("data/a.jpg")
    write_file("data/export.json", json.dumps([{"id": 1, "data": {"image": "a.jpg"}, "annotations": []}]))
    layers = {"eschar-0": LEFT, "wound-0": SQUARE, "wound-1": RIGHT}
    for name, points in layers.items():
        content = encode_image(Image.fromarray(draw_with_pillow(points)))
        write_file(f"data/task-1-annotation-1-by-1-tag-{name}.png", content)
    wound = draw_with_pillow(SQUARE, RIGHT)
    assert np.array_equal(load_class_masks(classes="all")[0], [draw_with_pillow(LEFT) & ~wound, wound])


def test_binary_mask_beside_annotated_classes_is_reported():
    write_labelme("a", ("wound", "polygon", LEFT), ("eschar", "polygon", RIGHT))
    write_file("data/a_mask.png", WHITE_MASK)
    assert list(list_data(classes="all").ignored.values()) == [["a_mask.png"]]
