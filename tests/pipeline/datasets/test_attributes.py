"""Overlapping classes with one mask file each."""

import numpy as np
import pytest

from dermprep.pipeline.masks.spec import MaskClasses
from tests.helpers import write_file, write_zip
from tests.pipeline.datasets.helpers import list_data, load_class_masks, write_placeholder_files
from tests.pipeline.masks.helpers import MASK, RGB, STRIPE, WHITE_MASK

TASK_2 = "ISIC2018_Task2_Training_GroundTruth_v3"
IMAGES = "ISIC2018_Task1-2_Training_Input"
EMPTY = np.zeros_like(MASK)


def write_attributes(prefix, **masks):
    for name, mask in masks.items():
        write_file(f"data/{prefix}_attribute_{name}.png", mask.astype(np.uint8) * 255)


@pytest.fixture
def isic_source():
    for number in (1, 2, 3):
        write_file(f"data/{IMAGES}/ISIC_{number}.jpg", RGB)
    write_file("data/ISIC2018_Task1_Training_GroundTruth/ISIC_3_segmentation.png", WHITE_MASK)
    write_attributes(f"{TASK_2}/ISIC_1", pigment_network=MASK, globules=MASK | STRIPE, streaks=EMPTY)
    write_attributes(f"{TASK_2}/ISIC_2", pigment_network=MASK, streaks=EMPTY)


@pytest.mark.parametrize(("dataset", "image_id"), [("isic2018", "ISIC_1"), ("folder", f"{IMAGES}/ISIC_1")])
def test_attributes_are_overlapping_classes(isic_source, dataset, image_id):
    expected = MaskClasses(("globules", "pigment_network", "streaks"), overlap=True)
    assert list_data(dataset, classes="all").spec.mask_classes == expected
    masks = load_class_masks(image_id, dataset=dataset, classes="all")
    np.testing.assert_equal(masks, ([MASK | STRIPE, MASK, EMPTY], [EMPTY] * 3))


def test_missing_attribute_is_ignored_and_blank_one_is_empty(isic_source):
    masks = load_class_masks("ISIC_2", dataset="isic2018", classes="streaks,globules")
    np.testing.assert_equal(masks, ([EMPTY, EMPTY], [EMPTY, ~EMPTY]))


@pytest.mark.parametrize(("classes", "expected"), [(None, [0, 0, 1]), ("all", [3, 2, 0])])
def test_classes_option_chooses_between_lesion_and_attribute_masks(isic_source, classes, expected):
    assert [len(entry.masks) for entry in list_data("isic2018", classes=classes).entries] == expected


@pytest.mark.parametrize("dataset", ["isic2018", "folder"])
def test_each_file_is_used_or_ignored_once(isic_source, dataset, tmp_path):
    write_attributes(f"{TASK_2}/ISIC_9", globules=MASK)
    listing = list_data(dataset, classes="globules")
    used = [file.name for entry in listing.entries for file in entry.get_files().values()]
    expected = [path.relative_to(tmp_path / "data").as_posix() for path in tmp_path.glob("data/*/*")]
    assert sorted(used + [name for names in listing.ignored.values() for name in names]) == sorted(expected)


def test_archived_and_extracted_attributes_are_one_copy(isic_source, tmp_path):
    write_zip(tmp_path / "data" / TASK_2, tmp_path / "data" / f"{TASK_2}.zip")
    assert len(list_data("isic2018", classes="all").entries[0].masks) == 3


def test_attribute_belongs_to_image_of_its_directory():
    write_placeholder_files("p1/images/a.jpg", "p2/images/a.jpg", "p2/masks/a_attribute_streaks.png")
    assert [len(entry.masks) for entry in list_data(classes="all").entries] == [0, 1]


def test_attribute_of_deleted_image_is_not_given_to_another_patient():
    write_placeholder_files("p1/a.jpg", "p1/b.jpg", "p1/b_attribute_streaks.png", "p2/a_attribute_streaks.png")
    assert [len(entry.masks) for entry in list_data(classes="all").entries] == [0, 1]


def test_attribute_that_fits_several_images_fails_them():
    write_placeholder_files("p1/a.jpg", "p2/a.jpg", "other/a_attribute_streaks.png")
    assert "could be the mask of p1/a.jpg" in list_data(classes="all").entries[0].error


def test_annotators_are_fused_by_class():
    write_file("data/images/a.png", RGB)
    write_attributes("masks_ann/a", globules=MASK, streaks=MASK)
    write_attributes("masks_bob/a", globules=STRIPE, streaks=EMPTY)
    assert np.array_equal(load_class_masks(classes="all", annotator="union")[0], [MASK | STRIPE, MASK])
