"""One class map for a whole source: which pixel values and annotation classes are lesion."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from dermprep.pipeline import DermprepError
from dermprep.pipeline.masks.spec import LESION_CLASSES
from tests.helpers import encode_image, encode_palette_image, write_file
from tests.pipeline.datasets.annotations.helpers import (
    LEFT,
    RIGHT,
    SQUARE,
    create_polygon,
    draw_with_pillow,
    write_coco,
    write_labelme,
)
from tests.pipeline.datasets.helpers import (
    get_labels,
    get_mask_counts,
    list_data,
    load_class_masks,
    load_masks,
    plan_source,
)
from tests.pipeline.masks.helpers import (
    MASK,
    MMSEGMENTATION,
    NNUNET,
    STRIPE,
    VOC,
    VOC_PALETTE,
    WHITE_MASK,
    X,
    Y,
    write_nnunet_labels,
    write_pairs,
)

SOFT_MASK = np.asarray(Image.fromarray(WHITE_MASK).filter(ImageFilter.GaussianBlur(2)))


@pytest.fixture(params=["nnU-Net", "CVAT"])
def write_class_masks(request):
    """Return a writer of masks in which index 1 is ``mole``, 2 is ``ruler``, and 3 is not in the class list."""

    def write_masks(**masks):
        if request.param == "CVAT":
            colors = np.uint8([[0, 0, 0], [9, 9, 90], [250, 50, 83], [1, 2, 3]])
            write_pairs(VOC, **{name: colors[indices] for name, indices in masks.items()})
            write_file("data/labelmap.txt", "# label:color_rgb::\nbackground:0,0,0::\nmole:9,9,90::\nruler:250,50,83::")
        else:
            write_pairs(NNUNET, **masks)
            write_nnunet_labels(mole=1, ruler=2)

    return write_masks


@pytest.fixture
def two_class_annotations():
    write_labelme("a", ("mole", "polygon", LEFT), ("ruler", "polygon", RIGHT))
    write_labelme("b", ("ruler", "polygon", RIGHT))


def test_ignore_label_is_not_lesion():
    write_pairs(NNUNET, a=MASK + 2 * STRIPE)
    write_nnunet_labels(lesion=1, ignore=2)
    assert np.array_equal(load_masks()["a"], MASK)


@pytest.mark.parametrize("has_class_list", [False, True])
def test_255_is_lesion_where_no_mask_has_class_indices(has_class_list):
    write_pairs(NNUNET, a=255 * MASK, b=255 * MASK)
    if has_class_list:
        write_nnunet_labels(lesion=1)
    assert np.array_equal(load_masks()["b"], MASK)


@pytest.mark.parametrize("layout", [NNUNET, VOC, MMSEGMENTATION], ids=["nnU-Net", "VOC", "MMSegmentation"])
@pytest.mark.parametrize("has_palette", [False, True])
def test_class_index_is_lesion_and_255_is_ignored(layout, has_palette):
    expected = X + Y > -1.7  # polarity inference would choose the corner
    indices = expected.astype(np.uint8)
    indices[:3, :3] = 255
    write_pairs(layout, a=encode_palette_image(indices, VOC_PALETTE) if has_palette else indices)
    assert np.array_equal(load_masks()["a"], expected)


@pytest.mark.parametrize("others", [{}, {"b": MASK, "c": MASK}])
def test_soft_mask_beside_class_list_is_thresholded_at_midrange(others):
    write_pairs(NNUNET, a=SOFT_MASK, **others)
    write_nnunet_labels(lesion=1)
    assert np.array_equal(load_masks()["a"], SOFT_MASK > 127)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
def test_background_color_comes_from_labelmap(file_format):
    write_pairs(VOC, a=encode_image(np.uint8([(0, 128, 0), (250, 50, 83)])[MASK.astype(int)], file_format))
    write_file("data/labelmap.txt", "background:0,128,0::\nlesion:250,50,83::\n")
    assert np.count_nonzero(load_masks()["a"] != MASK) < MASK.sum() / 50


def test_roboflow_class_table_names_pixel_values():
    write_pairs(("train/{}.jpg", "train/{}_mask.png"), a=2 * MASK + STRIPE, b=STRIPE)
    write_file("data/train/_classes.csv", "Pixel Value, Class\n0, background\n1, ruler\n2, wound")
    np.testing.assert_equal(load_masks(lesion="wound"), {"train/a": MASK, "train/b": np.zeros_like(MASK)})
    assert plan_source(lesion="wound").ignored == {}


def test_each_labelme_export_uses_its_class_list():
    for name, classes, indices in [("a", "mole\nruler", MASK + 2 * STRIPE), ("b", "ruler\nmole", 2 * MASK + STRIPE)]:
        write_pairs(("{}_json/img.png", "{}_json/label.png"), **{name: indices})
        write_file(f"data/{name}_json/label_names.txt", f"_background_\n{classes}\n")
    np.testing.assert_equal(load_masks(lesion="mole"), {"a_json/img": MASK, "b_json/img": MASK})


def test_class_list_with_several_classes_requires_lesion_option(write_class_masks):
    write_class_masks(a=MASK + 2 * STRIPE)
    with pytest.raises(DermprepError, match="several classes: mole, ruler"):
        plan_source()


def test_lesion_option_selects_from_class_list(write_class_masks):
    write_class_masks(a=MASK + 2 * STRIPE, b=2 * STRIPE)
    np.testing.assert_equal(load_masks(lesion="mole"), {"a": MASK, "b": np.zeros_like(MASK)})


def test_value_outside_class_list_fails_only_its_image(write_class_masks, build_store):
    write_class_masks(a=MASK + 2 * STRIPE, b=2 * STRIPE, c=3 * MASK)
    failed = build_store(lesion="mole").failed
    assert list(failed) == ["c"]
    assert "class list lacks" in failed["c"]


@pytest.mark.parametrize(
    ("lesion", "message"),
    [(None, r"several classes: mole, ruler\. Select the lesion classes with `lesion="), ("moles", "no class 'moles'")],
)
def test_annotations_with_several_classes_require_valid_lesion_option(two_class_annotations, lesion, message):
    with pytest.raises(DermprepError, match=message):
        plan_source(lesion=lesion)


@pytest.mark.parametrize(("lesion", "first", "second"), [("Mole", [LEFT], []), ("all", [LEFT, RIGHT], [RIGHT])])
def test_lesion_option_selects_annotation_classes(two_class_annotations, lesion, first, second):
    np.testing.assert_equal(load_masks(lesion=lesion), {"a": draw_with_pillow(*first), "b": draw_with_pillow(*second)})


def test_class_name_is_refused_for_a_source_without_classes():
    write_pairs(a=WHITE_MASK)
    with pytest.raises(DermprepError, match=r"`lesion='\?'` is not dark, bright"):
        plan_source(lesion="?")


def test_diagnosis_classes_are_lesions_and_labels():
    melanoma, nevus = create_polygon(SQUARE, "Melanoma"), create_polygon(SQUARE, "nevus")
    write_coco({"a": [melanoma], "b": [nevus], "c": [melanoma, nevus]})
    planned = plan_source()
    assert get_labels(planned) == ["Melanoma", "nevus", ""]
    assert get_mask_counts(planned) == [1, 1, 1]


def test_normal_skin_class_is_not_assumed_to_be_lesion():
    write_coco({"a": [create_polygon(SQUARE, "melanoma")], "b": [create_polygon(SQUARE, "normal")]})
    with pytest.raises(DermprepError, match="several classes: melanoma, normal"):
        plan_source()


def test_error_for_several_classes_offers_classes_option(two_class_annotations):
    with pytest.raises(DermprepError, match="`classes='all'`"):
        list_data()


@pytest.mark.parametrize(("index", "labels"), [(255, {}), (2, {"ignore": 2})])
def test_binary_mask_has_ignore_pixels(index, labels):
    write_pairs(NNUNET, a=MASK + index * STRIPE)
    write_nnunet_labels(lesion=1, **labels)
    assert list_data().spec.mask_classes == LESION_CLASSES
    np.testing.assert_equal(load_class_masks(), ([MASK], [STRIPE]))


def test_ignore_shape_covers_binary_mask():
    write_labelme("a", ("__ignore__", "polygon", SQUARE), ("mole", "polygon", LEFT))
    assert list_data().spec.mask_classes == LESION_CLASSES
    ignored = draw_with_pillow(SQUARE)
    np.testing.assert_equal(load_class_masks(), ([draw_with_pillow(LEFT) & ~ignored], [ignored]))


def test_source_without_ignore_pixels_has_no_mask_classes(two_class_annotations):
    assert list_data(lesion="mole").spec.mask_classes is None


def test_unlabeled_class_at_index_0_is_background():
    write_pairs(("{}.jpg", "{}_mask.png"), a=MASK)
    write_file("data/_classes.csv", "Pixel Value, Class\n0, unlabeled\n1, wound")
    assert not load_class_masks()[1].any()


def test_classes_option_selects_from_class_list(write_class_masks):
    write_class_masks(a=MASK + 2 * STRIPE)
    assert np.array_equal(load_class_masks(classes="ruler,mole")[0], [STRIPE, MASK])
