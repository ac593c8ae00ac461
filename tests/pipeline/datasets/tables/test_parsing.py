"""Tables in each dialect, encoding and file format."""

import zipfile

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets.tables import parsing
from tests.helpers import write_file
from tests.pipeline.datasets.helpers import (
    get_patient,
    plan_source,
    write_columns,
    write_placeholder_images,
    write_workbook,
)
from tests.pipeline.datasets.tables.helpers import ROWS, format_csv, write_case_images

EXPECTED = {
    "IMG_001": ("nevus", ("lesion:l1",)),
    "IMG_002": ("melanoma", ("patient:patient_7", "lesion:l1")),
    "IMG_003": ("nevus", ("patient:patient_7",)),
    "IMG_004": ("nevus", ()),
}
GERMAN_COLUMNS = "image=Bild,label=befund,patient=Wer,lesion=Herd"


def format_with_ids(template):
    return format_csv([ROWS[0], *([template.format(row[0]), *row[1:]] for row in ROWS[1:])])


VARIANTS = {
    "plain": format_csv(ROWS),
    "semicolons and a title": "\ufeffCases\r\n\r\n" + format_csv(ROWS, ";") + "\r\n;;;;;\r\nTotal;4",
    "extensions": format_with_ids("{}.JPG"),
    "another machine's paths": format_with_ids(r"D:\study\images\{}.jpg"),
    "an unknown header": format_csv([["Foto", *ROWS[0][1:]], *ROWS[1:]]),
    "an index column": format_csv([[str(i - 1) if i else "", *row] for i, row in enumerate(ROWS)]),
}


def read_labels_and_groups(**options):
    planned = plan_source(**options)
    assert planned.failed == {}
    return {row.id: (row.label, row.group_keys) for row in planned.rows}


@pytest.fixture
def workbook_path():
    """A workbook outside the source, with a sheet of notes, a title row and unknown column names."""
    write_case_images()
    rows = [[int(cell) if cell.isdigit() else cell.lstrip("=") or None for cell in row] for row in ROWS[1:]]
    header = ["Bild", "Befund", "Herd", "Wer", "age", "x"]
    write_workbook({"notes": [["Notes on the study"]], "cases": [["Cases"], [], header, *rows]}, path="cases.xlsx")
    return "cases.xlsx"


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_each_csv_variant_gives_the_same_labels_and_groups(content):
    write_case_images()
    write_file("data/cases.csv", content)
    write_file("data/budget.csv", "item,cost\nlens,3")
    assert read_labels_and_groups() == EXPECTED


def test_workbook_is_read_with_explicit_columns(workbook_path):
    assert read_labels_and_groups(table=workbook_path, columns=GERMAN_COLUMNS) == EXPECTED


def test_dry_run_prints_column_roles(workbook_path, run_cli):
    options = ["--table", workbook_path, "--columns", GERMAN_COLUMNS, "--dry-run"]
    output = run_cli("prep", "build", "--dataset", "folder", "--source", "data", *options).stdout
    assert "Table cases.xlsx: image=Bild, label=Befund, group=Wer+Herd" in output


def test_unknown_column_error_lists_the_header(workbook_path):
    with pytest.raises(DermprepError, match=r"no such column\. It has Bild, Befund"):
        plan_source(table=workbook_path, columns="label=dx")


def test_merged_cells_apply_to_every_row():
    write_placeholder_images()
    patients = [f"P{get_patient(index)}" for index in range(48)]
    rows = [["patient_id", "image"], *([patient, f"im{index:03}"] for index, patient in enumerate(patients))]
    write_workbook({"cases": rows}, [f"A{first}:A{first + 3}" for first in range(2, 50, 4)])
    assert [row.group for row in plan_source().rows] == patients


@pytest.mark.parametrize("name", ["Doë Löbö-Voçbôgä", "久芭利练", "Биде Габеви"])
def test_utf8_table_with_one_non_ascii_value_is_read_as_utf8(name):
    write_columns({"patient": lambda index: f"PAT_{index}" if index else name})
    assert plan_source().rows[0].group == name


def test_workbook_over_the_uncompressed_limit_is_refused(monkeypatch):
    write_case_images()
    monkeypatch.setattr(parsing, "MAX_WORKBOOK_BYTES", 1 << 20)
    with zipfile.ZipFile("data/cases.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", bytes(2 << 20))
    with pytest.raises(DermprepError, match="holds 2 MiB, over the limit of 1 MiB"):
        plan_source()
