"""A multiclass study with covariates on a store with no masks. The encoder is tiny, and its weights are random."""

import json
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from dermprep.model import apply_classifier, classify
from dermprep.pipeline import DermprepError, build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_csv, write_file, write_tiny_encoder
from tests.pipeline.store.helpers import use_temporary_directory

LABELS = ["<b>$x^$", "MEL", "NV"]
RARE_LABEL = "DF"


@pytest.fixture(scope="module")
def study(client, tmp_path_factory):
    """48 images of 24 lesions, whose tint separates the first label and whose age the others, and 2 of `RARE_LABEL`."""
    with use_temporary_directory(tmp_path_factory) as directory:
        lines = ["image,label,lesion_id,age,sex,code"]
        for seed in range(50):
            lesion = seed // 2
            index = lesion % 3
            rgb = generate_lesion(700 + seed, 48, 64)[0] * np.array([1, 0.5 if index == 0 else 1, 1])
            write_file(f"data/images/{seed}.png", rgb.astype(np.uint8))
            age = "" if lesion == 0 else 20 + lesion + 40 * (index == 1)
            label = LABELS[index] if lesion < 24 else RARE_LABEL
            lines.append(f"{seed}.png,{label},L{lesion},{age},{'fm'[lesion % 2]},{index}")
        write_file("data/table.csv", "\n".join(lines))
        store = build("folder", "data", "store.zarr", size=32, outputs="rgb", client=client).store
        options = {"exclude": RARE_LABEL, "covariates": "age,sex", "by": "sex", "folds": 3, **write_tiny_encoder()}
        result = classify(store, "model", multiclass=True, client=client, **options)
    model = directory / "model"
    return SimpleNamespace(
        store=store, result=result, model=model, source=directory / "data", rows=read_csv(model / "scores.csv")
    )


def get_probabilities(rows):
    return np.array([[float(row[f"probability_{label}"]) for label in LABELS] for row in rows])


def test_image_and_covariates_together_separate_the_labels(study):
    assert study.result["balanced_accuracy"] > 0.85


def test_whole_images_are_embedded(study):
    assert (study.result["masks"], list(study.result["sets"])) == ("none", ["embedding"])


def test_probabilities_sum_to_one(study):
    assert get_probabilities(study.rows).sum(axis=1) == pytest.approx(1)


def test_scores_reproduce_the_metrics(study):
    labels = [[row[name] for row in study.rows] for name in ("label", "predicted_label")]
    assert balanced_accuracy_score(*labels) == pytest.approx(study.result["balanced_accuracy"])
    assert confusion_matrix(*labels, labels=study.result["labels"]).tolist() == study.result["confusion_matrix"]


def test_each_lesion_is_in_one_fold(study):
    folds = defaultdict(set)
    for row in study.rows:
        folds[row["lesion_id"]].add(row["fold"])
    assert set(map(frozenset, folds.values())) == {frozenset("1"), frozenset("2"), frozenset("3")}


def test_subgroups_are_scored(study):
    assert {name: item["images"] for name, item in study.result["by"]["sex"].items()} == {"f": 24, "m": 24}


@pytest.mark.parametrize("stem", ["roc", "confusion_matrix", "reliability"])
def test_pdf_figure_has_truetype_fonts(study, stem):
    assert b"/FontFile2" in (study.model / f"{stem}.pdf").read_bytes()


def test_report_has_the_figures(study):
    assert (study.model / "report.html").read_text().count("data:image/svg+xml") == 3


def test_report_escapes_labels(study):
    assert "<th>&lt;b&gt;$x^$" in (study.model / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "These have fewer: DF (1). Omit each with --exclude"),
        ("--exclude df --folds 9", "or pass --folds 8"),
        ("--exclude df --covariates age,code", "--covariates code restates the label"),
        ("--exclude df --covariates label", "--covariates label restates the label"),
        ("--exclude df --covariates height", "has no column 'height'"),
        ("--exclude df --by height", "has no column 'height'"),
    ],
)
def test_invalid_study_is_rejected_before_loading_the_encoder(study, run_cli, options, message):
    arguments = ["--store", study.store, "--multiclass", "--weights", "missing.safetensors", *options.split()]
    assert message in run_cli("classify", *arguments, status=1).stderr


def test_image_files_with_a_table_score_as_the_store_does(study, client):
    apply_classifier(study.model, "a.csv", store=study.store, client=client)
    apply_classifier(study.model, "b.csv", photographs=study.source / "images", table=study.source / "table.csv")
    store_rows, file_rows = (sorted(read_csv(name), key=lambda row: row["id"]) for name in ("a.csv", "b.csv"))
    assert get_probabilities(file_rows) == pytest.approx(get_probabilities(store_rows), abs=1e-4)


def test_image_files_need_a_table(study):
    with pytest.raises(DermprepError, match="needs each image's age, sex"):
        apply_classifier(study.model, "a.csv", photographs=study.source / "images")


def test_incomplete_table_is_reported(study, run_cli):
    write_file("table.csv", "image,age,sex\n2,65,female\n4,,f")
    arguments = ["--model", study.model, study.source / "images", "--table", "table.csv", "--out", "a.csv", "--json"]
    result = json.loads(run_cli("classify", *arguments, status=1).stdout)
    predictions = {row["id"]: (row["predicted_label"], row["imputed_covariates"]) for row in read_csv("a.csv")}
    assert (predictions["2"], predictions["4"][1], predictions["0"]) == (("MEL", "sex"), "age", ("", ""))
    assert (len(result["failed"]), len(result["notes"])) == (48, 1)


@pytest.fixture(scope="module")
def binary_result(study, client, tmp_path_factory):
    """The result of detecting melanoma in the store of `study`. Only the age separates it from a nevus."""
    with use_temporary_directory(tmp_path_factory) as directory:
        options = {"negative": [LABELS[0], "NV"], "covariates": "age", "folds": 3, "repeats": 2, **write_tiny_encoder()}
        return classify(study.store, directory / "model", client=client, **options)


def test_binary_classifier_uses_covariates(binary_result):
    assert binary_result["auc"] > 0.95


def test_scores_have_the_folds_of_each_repeat(binary_result):
    rows = read_csv(Path(binary_result["folder"], "scores.csv"))
    assert [row["fold"] for row in rows] != [row["fold_repeat_2"] for row in rows]


def test_roc_legend_lists_the_positive_class_once(binary_result):
    svg = Path(binary_result["folder"], "roc.svg").read_text()
    assert re.findall(r"<!-- (mel\w*): ", svg) == ["melanoma"]
