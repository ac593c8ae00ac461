"""How tables join images, and which of their rows and columns are read."""

import pytest

from dermprep.pipeline import DermprepError
from tests.helpers import write_file
from tests.pipeline.datasets.helpers import (
    find_leaked_groups,
    get_labels,
    get_patient,
    plan_source,
    write_columns,
    write_placeholder_images,
    write_table,
    write_workbook,
)

CLASSES = ["BCC", "MEL", "NV"]


@pytest.mark.parametrize("first_cell", ["Total body photo", "#hash"])
def test_row_is_read_whatever_its_first_cell(first_cell):
    write_placeholder_images(2)
    write_table([["modality", "image", "patient"], ["close-up", "im000", "P1"], [first_cell, "im001", "P1"]])
    assert [row.group for row in plan_source().rows] == ["P1", "P1"]


@pytest.mark.parametrize("source", ["data", "data/cases.csv"])
def test_summary_row_is_reported(source):
    write_placeholder_images(2)
    write_table([["image", "MEL", "NV"], ["images/im000.jpg", 1, 0], ["images/im001.jpg", 0, 1], ["Total", 7, 9]])
    planned = plan_source(source=source)
    assert get_labels(planned) == ["MEL", "NV"]
    assert planned.rows_without_image == ["Total (cases.csv, line 4)"]


@pytest.mark.parametrize("source", ["data", "data/cases.csv"])
def test_images_in_one_row_stay_in_one_split(source):
    write_placeholder_images()
    rows = ([f"images/im{4 * case + column:03}.jpg" for column in range(4)] for case in range(12))
    write_table([[f"image_{column}_path" for column in range(4)], *rows])
    planned = plan_source(source=source)
    assert len(planned.rows) == 48
    assert find_leaked_groups(planned) == []


def test_one_mask_column_for_several_image_columns_is_refused():
    write_placeholder_images(2)
    write_file("data/other/m.png", "mask")
    write_table([["clinic", "derm", "mask"], ["im000", "im001", "other/m.png"]])
    with pytest.raises(DermprepError, match="one mask column, mask, for the image columns clinic, derm"):
        plan_source()


def test_labels_join_through_lesion_id():
    write_columns({"lesion_id": lambda index: f"IL_{index // 2}"}, 18)
    rows = ([f"IL_{lesion}", *(int(lesion % 3 == column) for column in range(3))] for lesion in range(9))
    write_table([["lesion_id", *CLASSES], *rows], "GroundTruth.csv")
    assert get_labels(plan_source()) == [CLASSES[index // 2 % 3] for index in range(18)]


def test_patients_join_through_lesion_id():
    write_columns({"lesion_id": lambda index: f"IL_{index}"})
    write_table([["lesion_id", "patient_id"], *([f"IL_{i}", get_patient(i)] for i in range(48))], "a_lesions.csv")
    assert find_leaked_groups(plan_source()) == []


def test_patient_table_joins_by_directory_name():
    for index in range(48):
        write_file(f"data/K{get_patient(index)}/im{index:03}.jpg", str(index))
    write_table([["patient", "sex"], *([f"K{patient}", "f"] for patient in range(12))])
    assert find_leaked_groups(plan_source()) == []


def test_every_worksheet_is_read():
    write_placeholder_images(4)
    header = ["image", "patient"]
    write_workbook({"train": [header, ["im000", 1], ["im001", 1]], "test": [header, ["im002", 2], ["im003", 2]]})
    assert [(row.split, row.group) for row in plan_source().rows] == [("train", "1")] * 2 + [("test", "2")] * 2


def test_table_is_found_at_any_depth():
    write_columns({"patient": get_patient}, name="a/b/c/d/cases.csv")
    assert find_leaked_groups(plan_source()) == []


def test_header_with_unnamed_index_column():
    write_placeholder_images(4)
    rows = ([index, index + 1, f"im{index:03}.jpg", 34, ("melanoma", "eczema")[index % 2]] for index in range(4))
    write_table([["", "SET_ID", "SET_file", "skin_tone", "disease"], *rows])
    assert get_labels(plan_source()) == ["melanoma", "eczema"] * 2


def test_row_that_resembles_a_header_is_read():
    write_placeholder_images(3)
    write_table([["Foto", "Art"], ["im000", "scan"], ["im001", "photo"], ["im002", "scan"]])
    assert plan_source().images_without_row == []


def test_table_without_header_is_refused():
    write_placeholder_images(2)
    write_table([["im000", "P1"], ["im001", "P1"]])
    with pytest.raises(DermprepError, match="has no header row"):
        plan_source()


def test_paths_through_other_directories_match_by_unique_file_name():
    write_placeholder_images(pattern="export/im{:03}.jpg")
    write_table([["image", "patient"], *([f"/mnt/raw/im{index:03}.jpg", get_patient(index)] for index in range(48))])
    assert plan_source().images_without_row == []


def test_shared_file_name_is_resolved_by_patient_column():
    for patient in ("ann", "bob"):
        write_file(f"data/{patient}/IMG_1.jpg", patient)
    write_table([["patient", "image", "dx"], ["ann", "IMG_1", "nevus"], ["bob", "IMG_1", "melanoma"]])
    assert get_labels(plan_source()) == ["nevus", "melanoma"]


def test_patient_table_that_matches_no_image_is_refused():
    write_placeholder_images(2)
    write_table([["image", "patient"], ["scan-a", "P1"], ["scan-b", "P1"]])
    with pytest.raises(DermprepError, match=r"No column of cases\.csv names these images"):
        plan_source()


def test_multilabel_flags_give_no_label():
    flags = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    names = ["Acne", "Blackhead", "Flat_wart", "Keloid"]
    write_columns(
        {name: lambda index, column=column: flags[index % 4][column] for column, name in enumerate(names)}, 12
    )
    assert set(get_labels(plan_source())) == {""}


def test_explicit_label_overrides_other_tables():
    write_columns({"dx": lambda index: "nevus"}, 2)
    write_columns({"review": lambda index: "scar"}, 2, "second.csv")
    assert get_labels(plan_source(columns="label=review")) == ["scar", "scar"]


def test_explicit_directory_label_overrides_table():
    write_placeholder_images(1, "acne/im{:03}.jpg")
    write_table([["image", "dx"], ["im000", "nevus"]])
    assert get_labels(plan_source(columns="label=folder")) == ["acne"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "image=dx"}, r"No column of cases\.csv names these images"),
        ({"columns": "label=dx", "table": "none"}, "`columns='label=dx'` was passed, but no table"),
    ],
)
def test_explicit_column_that_cannot_apply_is_refused(options, message):
    write_columns({"dx": lambda index: "nevus"}, 2)
    with pytest.raises(DermprepError, match=message):
        plan_source(**options)


def test_group_by_applies_beside_image_list_patient_column():
    for index in range(48):
        write_file(f"data/K{get_patient(index)}/im{index:03}.jpg", str(index))
    write_table([["image", "patient"], *([f"K{get_patient(i)}/im{i:03}.jpg", i] for i in range(48))])
    assert find_leaked_groups(plan_source(source="data/cases.csv", group_by="folder")) == []


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("image,MEL,NV,UNK,weight\nim000,1.0,0.0,0.0,1\nim001,0.0,1.0,0.0,1", ["MEL", "NV"]),
        ("image,melanoma,seborrheic_keratosis\nim000,1,0\nim001,0,0", ["melanoma", "other"]),
        ("image,malignant,smoker\nim000,1,1\nim001,0,0", ["malignant", "benign"]),
        ("image,acne,rosacea,eczema\nim000,0,0,1\nim001,1,0,0", ["eczema", "acne"]),
        ("image,itch,bleed,melanoma_history\nim000,1,0,1\nim001,0,1,0", ["", ""]),
        ("image,diagnosis,benign_malignant\nim000,unknown,benign\nim001,melanoma,malignant", ["benign", "melanoma"]),
        ("isic_id,diagnosis_1,diagnosis_3\nim000,Benign,\nim001,Benign,Nevus", ["Benign", "Nevus"]),
    ],
)
def test_label_is_read_from_several_columns(table, expected):
    write_placeholder_images(4)
    write_file("data/cases.csv", table)
    planned = plan_source()
    assert planned.failed == {}
    assert get_labels(planned)[:2] == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("data_split", ("train", "test")),
        ("Partition", ("Training", "TEST")),
        ("usage", ("train", "test")),
        ("is_test", ("False", "True")),
    ],
)
def test_split_column_is_detected(name, values):
    write_placeholder_images(2, "im{:03}.jpg")
    write_table([["image", name], ["im000.jpg", values[0]], ["im001.jpg", values[1]]])
    assert [row.split for row in plan_source(source="data/cases.csv").rows] == ["train", "test"]


def test_conflicting_split_columns_are_refused():
    write_table([["image", "first", "second"], ["a.jpg", "train", "test"]])
    with pytest.raises(DermprepError, match="different splits in first and second"):
        plan_source(source="data/cases.csv")


def test_table_names_give_splits():
    write_placeholder_images(4)
    write_file("data/train.csv", "image,mask\nim000,\nim001,")
    write_file("data/test.csv", "image,mask\nim002,other/q.png\nim003,")
    assert [row.split for row in plan_source().rows] == ["train", "train", "test", "test"]
