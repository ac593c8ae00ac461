"""The ids, splits, labels and groups that paths give."""

import pytest

from tests.pipeline.datasets.helpers import (
    find_leaked_groups,
    get_labels,
    get_mask_counts,
    get_patient,
    plan_source,
    write_placeholder_files,
)


@pytest.mark.parametrize(
    "directories",
    [
        ("TrainDataset", "ValDataset", "TestDataset"),
        ("train_set", "dev", "Test Data"),
        ("train2017", "val2017", "test2017"),
        ("ISIC_train", "ISIC_valid", "holdout"),
    ],
)
def test_directory_names_give_splits(directories):
    for index, directory in enumerate(directories):
        write_placeholder_files(f"{directory}/images/{index}.jpg", f"{directory}/masks/{index}.png")
    planned = plan_source()
    assert get_mask_counts(planned) == [1, 1, 1]
    assert {row.id: row.split for row in planned.rows} == {"0": "train", "1": "validation", "2": "test"}


@pytest.mark.parametrize("directory", ["outlines", "Ground Truth", "lesion_masks", "annotations"])
def test_mask_directory_name_is_recognized(directory):
    write_placeholder_files("photos/a.jpg", f"{directory}/a.png")
    assert [(entry.id, len(entry.masks)) for entry in plan_source().entries.values()] == [("a", 1)]


@pytest.mark.parametrize(
    ("image", "mask", "image_id", "split"),
    [
        ("imagesTr/a_0000.png", "labelsTr/a.png", "a", "train"),
        ("Dataset001_Skin/imagesTs/a_0000.png", "Dataset001_Skin/labelsTs/a.png", "a", "test"),
        ("img_dir/val/a.jpg", "ann_dir/val/a.png", "val/a", "validation"),
    ],
)
def test_tool_layout_gives_id_split_and_mask(image, mask, image_id, split):
    write_placeholder_files(image, mask)
    assert [(x.id, x.split, len(x.masks)) for x in plan_source().entries.values()] == [(image_id, split, 1)]


def test_kaggle_ph2_layout_is_paired_and_has_no_official_split():
    for index in range(10):
        write_placeholder_files(f"trainx/X_img_{index}.bmp", f"trainy/Y_img_{index}.bmp")
    planned = plan_source()
    pairs = {entry.id: [mask.name for mask in entry.masks] for entry in planned.entries.values()}
    assert pairs == {f"X_img_{index}": [f"trainy/Y_img_{index}.bmp"] for index in range(10)}
    assert len({row.split for row in planned.rows}) == 3


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["train/benign/a", "train/malignant/b"], {}, ["benign", "malignant"]),
        (["melanoma/ann/a", "nevus/bob/b"], {}, ["melanoma", "nevus"]),
        (["test/acne/a", "test/rash/b", "train/acne/c", "train/rash/d"], {}, ["acne", "rash"] * 2),
        (["test/ann/a", "train/bob/b", "train/cy/c"], {}, ["", "", ""]),
        (["1/a", "2/b"], {}, ["", ""]),
        (["acne/a", "rash/b"], {"columns": "label=folder"}, ["acne", "rash"]),
    ],
)
def test_class_directories_give_labels(names, options, expected):
    write_placeholder_files(*(f"{name}.jpg" for name in names))
    assert get_labels(plan_source(**options)) == expected


def test_group_by_folder_takes_first_directory_below_images():
    write_placeholder_files("val/images/ann/P1_left.jpg", "test/images/bob/P2_left.jpg")
    assert [(row.id, row.split, row.group) for row in plan_source(group_by="folder").rows] == [
        ("ann/P1_left", "validation", "ann"),
        ("bob/P2_left", "test", "bob"),
    ]


def test_group_by_name_takes_file_name_prefix():
    write_placeholder_files("P1_a.jpg", "patient_2_b.jpg")
    assert [row.group for row in plan_source(group_by="name").rows] == ["P1", "patient_2"]


@pytest.mark.parametrize("template", ["patient_{:02}/im{:03}.jpg", "P{}/im{:03}.jpg", "PAT_{}_{:03}.jpg"])
def test_patient_ids_in_paths_group_images(template):
    write_placeholder_files(*(template.format(get_patient(index), index) for index in range(48)))
    assert find_leaked_groups(plan_source()) == []


def test_roboflow_augmented_copies_share_a_split():
    write_placeholder_files(*(f"mole{index // 3}_jpg.rf.{index:032x}.jpg" for index in range(30)))
    assignments = {(row.id.partition("_")[0], row.split) for row in plan_source().rows}
    assert len(assignments) == 10
    assert len({split for _, split in assignments}) == 3
