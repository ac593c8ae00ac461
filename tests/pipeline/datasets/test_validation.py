"""Checks of a whole source: no patient leaks, and every file is accounted for."""

import re
import shutil
from itertools import groupby
from random import Random

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from dermprep.pipeline import DermprepError
from tests.helpers import write_file
from tests.pipeline.datasets.helpers import (
    find_leaked_groups,
    plan_source,
    write_columns,
    write_placeholder_images,
    write_table,
    write_workbook,
)

TABLE_FORMATS = st.fixed_dictionaries(
    {
        "patient_name": st.sampled_from(
            ["patient_id", "Patient ID (anon)", "a.b.subject", "MRN", "study no", "wer", ""]
        ),
        "patient_template": st.sampled_from(["P{}", "{}", "{}.0", "{:04}", "pt-{:03}", "7{:06}"]),
        "image_name": st.sampled_from(["image", "File name", "Foto", "img_path"]),
        "image_template": st.sampled_from(["im{:03}", "IM{:03}.JPG", "images/im{:03}.jpg", r"D:\raw\im{:03}.jpg"]),
        "repeats": st.sampled_from(["filled", "shuffled", "blank", "ditto", "merged", "formula"]),
        "delimiter": st.sampled_from([",", ";", "\t", None]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "has_title": st.booleans(),
        "has_total": st.booleans(),
        "column_order": st.permutations(range(4)),
    }
)


def write_cohort(patients, table_format, random):
    """Write the table of images whose patients are `patients`, in a format drawn from `TABLE_FORMATS`."""
    repeats = table_format["repeats"]
    continuations = {"blank": "", "ditto": '"', "merged": "", "formula": "=A1"}
    rows = []
    for index, patient in enumerate(patients):
        name = table_format["patient_template"].format(patient + 1)
        if index and patients[index - 1] == patient:
            name = continuations.get(repeats, name)
        modality = random.choice(["Dermoscopy", "Total body photo"])
        rows.append([table_format["image_template"].format(index), name, modality, 20 + 3 * patient])
    if repeats == "shuffled":
        random.shuffle(rows)
    header = [table_format["image_name"], table_format["patient_name"], "modality", "age"]
    order = table_format["column_order"]
    title = [["Skin study, 2020"], []] * table_format["has_title"]
    rows = title + [[row[column] for column in order] for row in (header, *rows)]
    rows += [["Total", len(patients)]] * table_format["has_total"]
    if table_format["delimiter"] and repeats not in ("merged", "formula"):
        write_table(rows, delimiter=table_format["delimiter"], encoding=table_format["encoding"])
        return
    column = "ABCD"[order.index(1)]
    lines = [list(group) for _, group in groupby(enumerate(patients, len(title) + 2), lambda item: item[1])]
    ranges = [f"{column}{group[0][0]}:{column}{group[-1][0]}" for group in lines if len(group) > 1]
    write_workbook({"cases": rows}, ranges if repeats == "merged" else ())


@settings(max_examples=100)
@given(st.lists(st.integers(1, 5), min_size=8, max_size=14), TABLE_FORMATS, st.integers(0, 99))
def test_no_patient_crosses_splits_unless_build_refuses(image_counts, table_format, seed):
    patients = [patient for patient, count in enumerate([3, 2, *image_counts]) for _ in range(count)]
    shutil.rmtree("data", ignore_errors=True)
    write_placeholder_images(len(patients))
    write_cohort(patients, table_format, Random(seed))
    try:
        planned = plan_source()
    except DermprepError as error:
        event("refused")
        assert re.search("`(columns|blank_groups)=", str(error))
    else:
        assert find_leaked_groups(planned, patients.__getitem__) == []


@pytest.mark.parametrize(
    ("dataset", "tables"),
    [
        ("isic2019", {"ISIC_2019_Training_GroundTruth.csv": "image,MEL,NV\nISIC_0000001,1,0"}),
        ("ham10000", {"ISIC2018_Task3_Training_GroundTruth.csv": "image,MEL,NV\nISIC_0000001,1,0"}),
        ("ham10000", {"HAM10000_metadata.csv": "lesion_id,image_id,dx\n,ISIC_0000001,nv"}),
        (
            "isic2024",
            {
                "ISIC_2024_Training_GroundTruth.csv": "isic_id,malignant\nISIC_0000001,0",
                "ISIC_2024_Training_Supplement.csv": "isic_id,lesion_id\nISIC_0000001,IL_1",
            },
        ),
    ],
)
def test_public_dataset_without_its_group_column_is_refused(dataset, tables):
    write_file("data/ISIC_0000001.jpg", "image")
    for name, content in tables.items():
        write_file(f"data/{name}", content)
    with pytest.raises(DermprepError, match=r"needs a \w+_id column to split by"):
        plan_source(dataset)


def test_group_none_builds_public_dataset_without_groups():
    write_file("data/ISIC_0000001.jpg", "image")
    write_file("data/ISIC_2019_Training_GroundTruth.csv", "image,MEL,NV\nISIC_0000001,1,0")
    assert plan_source("isic2019", columns="group=none").rows[0].label == "MEL"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("notes.txt", "not an image"),
        ("scan.dcm", "an unsupported image format"),
        ("via_project.json", "not in a supported annotation format"),
        ("budget.csv", "a table that names none of the images"),
        ("masks/other.png", "a mask with no image"),
        ("masks/im000_attribute_streaks.png", "a mask of a dermoscopic attribute"),
        ("Visualization/im000.jpg", "a visualization of annotations"),
        ("im000_json/label_viz.png", "a visualization of annotations"),
    ],
)
def test_unused_file_is_excluded_with_its_reason(name, reason):
    write_placeholder_images(1, "JPEGImages/im{:03}.jpg")
    write_file(f"data/{name}", "{}")
    assert plan_source().ignored == {reason: [name]}


def test_table_that_an_option_excludes_is_reported_as_a_table():
    write_columns({"dx": lambda index: "nevus"}, 1)
    assert plan_source(table="none").ignored == {"a table that is not read; `table=` selects one": ["cases.csv"]}


def test_cvat_xml_names_the_export_to_choose():
    write_placeholder_images(1)
    write_file("data/annotations.xml", '<annotations><image name="im000.jpg"><polygon points="1,1;2,2;3,1"/></image>')
    with pytest.raises(DermprepError, match=r"Export the task as COCO 1\.0"):
        plan_source()


def test_public_dataset_without_its_table_is_refused():
    write_file("data/ISIC_0000001.jpg", "image")
    with pytest.raises(DermprepError, match="lacks the table of ham10000"):
        plan_source("ham10000")
