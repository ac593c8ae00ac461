"""A CSV file as the source."""

import os

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets.source import list_source
from tests.helpers import write_file, write_pair
from tests.pipeline.datasets.helpers import plan_source

CSV = "image,mask,split,label,group\nimages/a.jpg,masks/a.png,train,nævus,007\nimages/é b.jpg,,val,melanoma,7\n"
VARIANTS = {
    "plain": CSV.encode(),
    "bom and crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CSV.encode("cp1252"),
    "unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "old mac": CSV.replace("\n", "\r").encode(),
    "semicolons": CSV.replace(",", ";").encode(),
    "sep line": ("sep=;\n" + CSV.replace(",", ";")).encode(),
    "header case": CSV.replace("image,mask", " Image ,MASK Path").encode(),
    "blank rows": CSV.replace("\n", "\n\n,,,,\n").encode(),
    "title and total": f"Skin study, 2020,,,\n\n{CSV}Total: 2,,,,\n".encode(),
    "backslashes": CSV.replace("/", "\\").encode(),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()).encode(),
}


def read_entries(content):
    write_file("images/a.jpg", b"")
    return list_source("folder", os.path.abspath(write_file("list.csv", content))).entries


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_each_csv_dialect_gives_the_same_entries(content):
    entries = read_entries(content)
    assert [(x.id, x.image.name, [mask.name for mask in x.masks], x.split, x.label, x.group) for x in entries] == [
        ("a", "images/a.jpg", ["masks/a.png"], "train", "nævus", "007"),
        ("é b", "images/é b.jpg", [], "validation", "melanoma", "7"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,a.png\n", "no column named image"),
        ("image,split\na.jpg,holdout\n", "line 2: the split 'holdout'"),
        ("image,mask\n,a.png\n", "line 2: the image cell is empty"),
        ("image,mask\na,b.jpg,a.png\n", "line 2: more cells"),
        ('image,label\na.jpg,"nevus\nb.jpg,nevus\n', "line 2: a quote is never closed"),
        ('image,label\na.jpg,"nevus\nb.jpg,"nevus\nc.jpg,nevus\n', "line 2: a quote is never closed"),
        ("image\na.jpg\nb.jpg\n", "None of the 2 images"),
    ],
)
def test_invalid_image_list_is_refused(content, message):
    with pytest.raises(DermprepError, match=message):
        read_entries(content)


def test_missing_file_fails_until_it_exists(build_store):
    write_pair("images/a.jpg", "masks/a.png", 0)
    assert "images/é b.jpg cannot be read" in build_store(write_file("list.csv", CSV)).failed["é b"]
    write_pair("images/é b.jpg", None, 1)
    report = build_store("list.csv")
    assert (report.built, report.skipped, report.failed) == (1, 1, {})


def test_dry_run_reports_missing_files(build_store):
    write_pair("images/a.jpg", None, 0)
    assert list(build_store(write_file("list.csv", CSV), dry_run=True).failed) == ["a", "é b"]


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [("label", "nevus", "melanoma"), ("patient", "ann", "bob"), ("split", "train", "test")],
)
def test_conflicting_rows_fail_their_image(column, first, second):
    write_file("a.jpg", "a")
    write_file("b.jpg", "b")
    write_file("list.csv", f"image,{column}\na.jpg,{first}\nb.jpg,{first}\n./a.jpg,{second}\nb.jpg,{first}\n")
    failed = plan_source(source="list.csv").failed
    assert list(failed) == ["a"]
    assert first in failed["a"]
    assert second in failed["a"]
