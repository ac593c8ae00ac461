"""The public datasets, as generated copies."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from dermprep.pipeline import DermprepError, plan
from dermprep.pipeline.datasets.registry import LAYOUTS
from tests.helpers import write_file, write_zip
from tests.pipeline.datasets.helpers import get_labels, get_mask_counts, plan_source, write_placeholder_files

A, B, C = (f"ISIC_002430{i}" for i in range(3))
TABLE_DATASETS = {
    "ham10000": (
        [f"HAM10000_images_part_1/{A}.jpg", f"HAM10000_images_part_2/{B}.jpg", f"boxes/{A}.png"],
        {"HAM10000_metadata": f"lesion_id,image_id,dx,dx_type\nHAM_1,{A},mel,histo\nHAM_1,{B},nv,histo"},
        ["mel", "nv"],
    ),
    "isic2019": (
        [f"ISIC_2019_Training_Input/{A}.jpg", f"ISIC_2019_Training_Input/{B}_downsampled.jpg"],
        {
            "ISIC_2019_Training_GroundTruth.csv": f"image,MEL,NV,UNK\n{A},1.0,0.0,0.0\n{B}_downsampled,0.0,1.0,0.0",
            "ISIC_2019_Training_Metadata.csv": f"image,age_approx,lesion_id\n{A},55,MSK4_1\n{B}_downsampled,,MSK4_1",
        },
        ["MEL", "NV"],
    ),
    "isic2020": (
        [f"train/{A}.jpg", f"train/{B}.jpg"],
        {
            "ISIC_2020_Training_GroundTruth.csv": "image_name,patient_id,diagnosis,benign_malignant,target\n"
            f"{A},IP_1,melanoma,malignant,1\n{B},IP_1,unknown,benign,0"
        },
        ["melanoma", "benign"],
    ),
    "isic2024": (
        [f"ISIC_2024_Training_Input/{A}.jpg", f"ISIC_2024_Training_Input/{B}.jpg"],
        {
            "ISIC_2024_Training_GroundTruth.csv": f"isic_id,malignant\n{A},1.0\n{B},0.0",
            "ISIC_2024_Training_Input/metadata.csv": f"isic_id,patient_id,sex\n{A},IP_1,male\n{B},IP_1,male",
        },
        ["malignant", "benign"],
    ),
    "isic-archive": (
        [f"images/{A}.jpg", f"images/{B}.jpg"],
        {
            "images/metadata.csv": "isic_id,diagnosis_1,diagnosis_2,diagnosis_3,diagnosis_4,lesion_id,patient_id\n"
            f'{A},Malignant,Malignant melanocytic,"Melanoma, NOS",x,IL_1,\n{B},Benign,,,,IL_1,IP_1'
        },
        ["Melanoma, NOS", "Benign"],
    ),
    "pad-ufes-20": (
        ["imgs_part_1/PAT_8_15_820.png", "imgs_part_2/PAT_8_16_821.png"],
        {
            "metadata.csv": "patient_id,lesion_id,smoke,diagnostic,img_id\n"
            "PAT_8,15,True,MEL,PAT_8_15_820.png\nPAT_8,16,False,NEV,PAT_8_16_821.png"
        },
        ["MEL", "NEV"],
    ),
}
# The two image ids of each dataset that has a `LabelSchema`, their path template, and the name of the label table.
LABELED_DATASETS = {
    "isic2016": ((A, B), "ISBI2016_ISIC_Part1_Test_Data/{0}.jpg", "ISBI2016_ISIC_Part3_Test_GroundTruth.csv"),
    "isic2017": ((A, B), "ISIC-2017_Training_Data/{0}.jpg", "ISIC-2017_Training_Part3_GroundTruth.csv"),
    "ph2": (("IMD003", "IMD058"), "{0}/{0}_Dermoscopic_Image/{0}.bmp", "PH2_dataset.txt"),
}
ISIC2017_TABLE = f"image_id,melanoma,seborrheic_keratosis\n{A},1.0,0.0\n{B},0.0,0.0\n"
PH2_ROWS = "|| IMD003 ||  || 0 || 0 | T ||\r\n|| IMD058 || Lentigo || 2 || 2 | AT ||\r\n"
PH2_HEADER = "||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry | Pigment Network ||\r\n"
PH2_LEGEND = "\r\nLegends for Clinical Diagnosis:\r\n0 - Common Nevus;\r\nLegends for Dots, Streaks:\r\nA - Absent;"


def write_table_dataset(dataset):
    images, tables, _ = TABLE_DATASETS[dataset]
    write_placeholder_files(*images)
    for name, content in tables.items():
        write_file(f"data/{name}", content)


def write_labeled_dataset(dataset, table):
    image_ids, template, table_name = LABELED_DATASETS[dataset]
    write_placeholder_files(*map(template.format, image_ids))
    write_file(f"data/{table_name}", table)


def plan_paired_dataset(dataset):
    """Plan `dataset`, and check that each of its images has a mask."""
    planned = plan_source(dataset)
    assert planned.failed == {}
    assert set(get_mask_counts(planned)) == {1}
    return planned


def count_splits(planned):
    return Counter(row.split for row in planned.rows)


@pytest.fixture(params=[False, True], ids=["extracted", "zipped"])
def table_dataset_plan(request, dataset):
    write_table_dataset(dataset)
    for directory in [path for path in Path("data").iterdir() if request.param and path.is_dir()]:
        write_zip(directory, f"{directory}.zip")
        shutil.rmtree(directory)
    planned = plan_source(dataset)
    assert planned.failed == {}
    return planned


@pytest.mark.parametrize("dataset", TABLE_DATASETS)
def test_table_gives_labels(dataset, table_dataset_plan):
    assert get_labels(table_dataset_plan) == TABLE_DATASETS[dataset][2]


@pytest.mark.parametrize("dataset", TABLE_DATASETS)
def test_table_gives_groups(table_dataset_plan):
    first, second = table_dataset_plan.rows
    assert set(first.group_keys) & set(second.group_keys)
    assert first.split == second.split


def test_mask_is_found_anywhere_in_a_dataset_without_official_masks():
    write_table_dataset("isic2019")
    write_placeholder_files(f"masks/{A}_segmentation.png")
    assert get_mask_counts(plan_source("isic2019")) == [1, 0]


def test_official_test_split_is_the_only_test_split():
    write_table_dataset("isic2019")
    write_placeholder_files(f"ISIC_2019_Test_Input/{C}.jpg")
    assert [row.split == "test" for row in plan_source("isic2019").rows] == [False, False, True]


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_example_path_is_read_without_a_table(dataset):
    write_placeholder_files(LAYOUTS[dataset].example_path)
    assert len(plan_source(dataset, table="none").rows) == 1


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_missing_dataset_error_names_its_license(dataset):
    download = LAYOUTS[dataset].download
    with pytest.raises(DermprepError, match=download.license if download else "owners' terms"):
        plan(dataset)


@pytest.mark.parametrize(
    ("dataset", "table", "expected"),
    [
        ("isic2016", f"{A},malignant\n{B},benign\n", ["melanoma", "benign"]),
        ("isic2016", f"{A},1.0\n{B},0.0\n", ["melanoma", "benign"]),
        ("isic2016", f",image,label\n0,{A},Benign\n1,{B},Malignant\n", ["benign", "melanoma"]),
        ("isic2017", ISIC2017_TABLE, ["melanoma", "nevus"]),
        ("isic2017", f'"{A}";"0";"1"\n"{B}";"";""\n', ["seborrheic_keratosis", ""]),
        ("ph2", PH2_HEADER + PH2_ROWS + PH2_LEGEND, ["common_nevus", "melanoma"]),
        ("ph2", "|| Name || Histology ||\r\n" + PH2_ROWS, ["common_nevus", "melanoma"]),
        ("ph2", "Name\tHistological Diagnosis\tClinical Diagnosis\tAsymmetry\r\nIMD058\t\t2\t0\r\n", ["", "melanoma"]),
        ("ph2", "\ufeffName,Clinical Diagnosis,Asymmetry\nIMD003,1,2\n,,\n0 - Co,,", ["atypical_nevus", ""]),
    ],
)
def test_label_table_gives_labels(dataset, table, expected):
    write_labeled_dataset(dataset, table)
    assert get_labels(plan_source(dataset)) == expected


@pytest.mark.parametrize(("dataset", "table"), [("isic2017", ""), ("ph2", "Name\tClass\tAsymmetry\nIMD003\t0\t2\n")])
def test_label_table_in_another_format_is_refused(dataset, table):
    write_labeled_dataset(dataset, table)
    with pytest.raises(DermprepError, match="has no diagnoses in this dataset's format"):
        plan_source(dataset)


def test_label_table_adds_no_metadata_or_messages():
    write_labeled_dataset("isic2017", f"{ISIC2017_TABLE}{C},0.0,1.0\n")
    planned = plan_source("isic2017")
    assert (planned.listing.metadata, planned.notes, planned.rows_without_image, planned.ignored) == ({}, [], [], {})


def test_conflicting_diagnoses_fail_their_image():
    write_labeled_dataset("isic2017", f"{ISIC2017_TABLE}{A},0.0,0.0\n")
    failed = plan_source("isic2017").failed
    assert list(failed) == [A]
    assert "line 4: it is listed with the labels 'melanoma' and 'nevus'" in failed[A]


@pytest.mark.parametrize(("table", "expected"), [("none", "melanoma"), ("data/review.csv", "scar")])
def test_label_table_applies_unless_table_option_gives_a_label(table, expected):
    write_labeled_dataset("isic2017", ISIC2017_TABLE)
    write_file("data/review.csv", f"image,label\n{A},scar")
    assert get_labels(plan_source("isic2017", table=table)) == [expected, "nevus"]


def test_isic2016_takes_validation_from_training():
    for index in range(12):
        prefix, name = f"ISBI2016_ISIC_Part1_{'Training' if index < 10 else 'Test'}", f"ISIC_{index:07}"
        write_placeholder_files(f"{prefix}_Data/{name}.jpg", f"{prefix}_GroundTruth/{name}_Segmentation.png")
    planned = plan_paired_dataset("isic2016")
    assert count_splits(planned) == {"train": 9, "validation": 1, "test": 2}
    assert planned.rows[11].split == "test"


def test_isic2017_may_have_only_one_split():
    prefix = "ISIC-2017_Test_v2"
    write_placeholder_files(f"{prefix}_Data/{B}.jpg", f"{prefix}_Part1_GroundTruth/{B}_segmentation.png")
    write_file(f"data/{prefix}_Part3_GroundTruth.csv", ISIC2017_TABLE)
    assert [(row.id, row.split, row.label) for row in plan_paired_dataset("isic2017").rows] == [(B, "test", "nevus")]


def test_isic2018_has_official_splits():
    for name, split in {A: "Training", B: "Validation", C: "Test"}.items():
        directory = f"ISIC2018_Task1-2_{split}_Input"
        mask = f"ISIC2018_Task1_{split}_GroundTruth/{name}_segmentation.png"
        write_placeholder_files(f"{directory}/{name}.jpg", f"{directory}/ATTRIBUTION.txt", mask)
    rows = plan_paired_dataset("isic2018").rows
    assert [(row.id, row.split, row.label) for row in rows] == [
        (A, "train", ""),
        (B, "validation", ""),
        (C, "test", ""),
    ]


def test_ph2_is_all_test_and_ignores_color_masks():
    for name in ("IMD003", "IMD058"):
        files = (f"Dermoscopic_Image/{name}.bmp", f"lesion/{name}_lesion.bmp", f"roi/{name}_R1_Label4.bmp")
        write_placeholder_files(*(f"PH2Dataset/PH2 Dataset images/{name}/{name}_{file}" for file in files))
    assert [(row.id, row.split) for row in plan_paired_dataset("ph2").rows] == [("IMD003", "test"), ("IMD058", "test")]


@pytest.fixture
def dermofit_plan():
    for index in range(10):
        stem = f"{'mel' if index % 2 else 'bcc'}/A{index}a/A{index}a"
        write_placeholder_files(f"{stem}.png", f"{stem}mask.png", "lesionlist.txt")
    return plan_paired_dataset("dermofit")


def test_dermofit_is_split_60_10_30(dermofit_plan):
    assert count_splits(dermofit_plan) == {"train": 6, "validation": 1, "test": 3}


def test_dermofit_labels_come_from_directories(dermofit_plan):
    assert get_labels(dermofit_plan) == ["bcc", "mel"] * 5


WATERLOO_IDS = ["melanoma/dermIS/D10", "melanoma/dermIS/D10_1", "notmelanoma/dermquest/D10", "notmelanoma/dermis/B2"]


@pytest.fixture
def waterloo_rows():
    for index, name in enumerate(WATERLOO_IDS):
        stem = f"Skin Image Data Set-{index // 2 + 1}/skin_data/{name}"
        write_placeholder_files(f"{stem}_orig.jpg", f"{stem}_contour.png")
    return plan_paired_dataset("waterloo").rows


def test_waterloo_ids_distinguish_equal_stems(waterloo_rows):
    assert {row.id: row.label for row in waterloo_rows} == {name: name.split("/")[0] for name in WATERLOO_IDS}


def test_waterloo_images_are_grouped_by_case(waterloo_rows):
    assert waterloo_rows[0].split == waterloo_rows[1].split
    assert len({row.group for row in waterloo_rows}) == 3
