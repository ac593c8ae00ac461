import shutil
from pathlib import Path

import pytest

from dermprep.model import evaluate
from dermprep.pipeline import build
from tests.browser import get_image_sizes, opened
from tests.helpers import read_csv, write_file, write_pair


@pytest.fixture(scope="module")
def summary(trained_run, client, tmp_path_factory):
    """The summary of an evaluation whose ids and labels contain markup and formulas."""
    directory = tmp_path_factory.mktemp("report")
    for seed, name in enumerate(["<b>", "=cmd"], 300):
        write_pair(directory / f"data/{name}.jpg", directory / f"data/{name}.png", seed)
    table = write_file(directory / "data/list.csv", "image,mask,label\n<b>.jpg,<b>.png,<i>\n=cmd.jpg,=cmd.png,@x\n")
    store = build("folder", table, directory / "store.zarr", size=32, client=client).store
    return evaluate(shutil.copytree(trained_run, directory / "run"), store, "all").summary


@pytest.fixture
def document(summary):
    return Path(summary["report"]).read_text()


@pytest.mark.parametrize("tag", ["b", "i"])
def test_report_escapes_markup(document, tag):
    assert f"&lt;{tag}&gt;" in document
    assert f"<{tag}>" not in document


def test_report_references_no_url(document):
    assert "http" not in document.replace("http-equiv", "")


@pytest.mark.parametrize("text", ["HD95", "scratch: 4-wide U-Net at 32 px, batch 8", "of 15;"])
def test_report_describes_metrics_and_run(document, text):
    assert text in document


def test_report_thumbnails_keep_aspect_ratio(summary):
    with opened(summary["report"]) as page:
        assert (288, 216) in get_image_sizes(page)


def test_table_escapes_formulas(summary):
    assert [(row["id"], row["label"]) for row in read_csv(summary["table"])] == [("<b>", "<i>"), ("'=cmd", "'@x")]


def test_summary_keeps_labels_unescaped(summary):
    assert list(summary["by_diagnosis"]) == ["<i>", "@x"]
