"""Applying table rows to images. An invalid row fails only the images that it names."""

import pytest

from tests.helpers import write_file
from tests.pipeline.datasets.helpers import (
    get_labels,
    plan_source,
    write_columns,
    write_placeholder_files,
    write_placeholder_images,
)


def test_invalid_flags_fail_only_their_rows():
    write_placeholder_images(4)
    write_file("data/cases.csv", "image;MEL;NV\nim000;1,0;0E+00\nim001;#REF!;1\nim002;0;1\nim003;1;1")
    planned = plan_source()
    assert get_labels(planned) == ["MEL", "", "NV", ""]
    assert "line 3: MEL is '#REF!'" in planned.failed["im001"]
    assert "MEL and NV" in planned.failed["im003"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("im001,nevus,extra", "cases.csv, line 3: more cells"),
        ("im001,nevus\r\nim001,scar", "line 4: it is listed with the labels"),
    ],
)
def test_invalid_row_fails_only_its_image(lines, message):
    write_placeholder_images(2)
    write_file("data/cases.csv", f"image,dx\r\nim000,nevus\r\n{lines}")
    failed = plan_source().failed
    assert list(failed) == ["im001"]
    assert message in failed["im001"]


def test_dry_run_reports_unmatched_rows_and_images(run_cli):
    write_placeholder_images(4)
    write_file("data/cases.csv", "image,dx,age\nim000,nevus,4\nim001,melanoma,5\nim009,nevus")
    output = run_cli("prep", "build", "--dataset", "folder", "--source", "data", "--dry-run").stdout
    assert "1 rows have no image: im009 (cases.csv, line 4)" in output
    assert "2 images have no row: im002, im003" in output


@pytest.fixture
def shared_name_plan():
    write_placeholder_files("ann/IMG_1.jpg", "bob/IMG_1.jpg", "bob/IMG_2.jpg", "bob/007.jpg")
    write_file("data/cases.csv", "image,label\nIMG_1,nevus\nann/IMG_2,scar\n7,wart")
    return plan_source()


def test_ambiguous_name_fails_every_candidate(shared_name_plan):
    assert sorted(shared_name_plan.failed) == ["ann/IMG_1", "bob/IMG_1"]


def test_path_in_another_patient_directory_does_not_match(shared_name_plan):
    assert shared_name_plan.images_without_row == ["bob/IMG_2"]


def test_number_matches_id_with_leading_zeros(shared_name_plan):
    assert {row.id: row.label for row in shared_name_plan.rows if row.label} == {"bob/007": "wart"}


def test_mask_column_attaches_listed_file():
    write_placeholder_files("other/q.png")
    write_columns({"mask": ["other/q.png", ""].__getitem__}, 2)
    assert [[mask.name for mask in entry.masks] for entry in plan_source().entries.values()] == [["other/q.png"], []]


def test_listed_mask_that_does_not_exist_fails_its_image():
    write_columns({"mask": lambda index: "masks/absent.png"}, 1)
    assert "masks/absent.png, which names no file" in plan_source().failed["im000"]
