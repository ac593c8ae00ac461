"""A patient stays in one split, however the id is written."""

import unicodedata

import pytest

from tests.helpers import write_file
from tests.pipeline.datasets.helpers import plan_source, write_placeholder_images


def plan_image_list(header, lines):
    write_placeholder_images(len(lines))
    rows = (f"images/im{index:03}.jpg,{line}" for index, line in enumerate(lines))
    return plan_source(source=write_file("data/list.csv", "\n".join([f"image,{header}", *rows])))


@pytest.mark.parametrize(
    ("header", "format_line"),
    [
        ("lesion_id,patient_id", lambda i: f"IL_{i},IP_{i % 10}"),
        ("patient_id,lesion_id", lambda i: f"IP_{i % 10},IL_{i}"),
        ("lesion_id,patient_id", lambda i: f"IL_{i % 10}," if i % 2 else f",IP_{i % 10}"),
        ("patient_id,lesion_id", lambda i: f"IP_{i if i < 10 else ''},IL_{i % 10}".replace("IP_,", ",")),
        ("patient,lesion_no", lambda i: f"{i % 10},{1 + i // 10}"),
        *((name, lambda i: i % 10) for name in ("patient_no", "PatientID", "Subject ID", "MRN", "case_number")),
        ("patient", lambda i: f"{i % 10}{'.0' if i < 10 else ''}"),
        ("patient", lambda i: f"{'00' if i < 10 else ''}{i % 10}"),
        ("patient", lambda i: unicodedata.normalize("NFC" if i < 10 else "NFD", f"Zoë {i % 10}")),
        ("patient", lambda i: f"ann {i % 10}" if i < 10 else f"ANN\u00a0{i % 10}"),
    ],
)
def test_images_of_one_patient_share_a_split(header, format_line):
    """Patient i has the images i and i + 10."""
    splits = [row.split for row in plan_image_list(header, list(map(format_line, range(20)))).rows]
    assert len(set(splits)) == 3
    assert splits[:10] == splits[10:]


def test_missing_value_markers_are_case_sensitive():
    rows = plan_image_list("patient", ["Nan", "Na", "Null", "NaN", "NA", "null", ""]).rows
    assert [row.group for row in rows] == ["Nan", "Na", "Null", "", "", "", ""]
