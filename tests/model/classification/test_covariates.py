import numpy as np
import pytest

from dermprep.model.classification.covariates import (
    CovariateEncoder,
    check_covariates,
    list_column_names,
    read_covariate_table,
)
from dermprep.pipeline import DermprepError
from dermprep.pipeline.image_batch import list_images
from tests.helpers import write_file, write_pair

LABELS = np.random.default_rng(0).choice(["nv", "mel", "bcc", "bkl"], 300, p=[0.6, 0.2, 0.1, 0.1])
NOISE = np.random.default_rng(1).random(300)


@pytest.fixture
def encoder():
    return CovariateEncoder.fit({"age": np.array([20, 40, np.nan]), "sex": np.array(["f", "m", ""])})


def encode_row(encoder, age, sex):
    return encoder.encode(encoder.parse_columns({"age": [age], "sex": [sex]}, ["a"]))[0].tolist()


@pytest.mark.parametrize(
    ("age", "sex", "expected"),
    [
        ("45,0", "F", [1.5, 0.5, -0.5]),
        ("999", "m", [4, -0.5, 0.5]),
        ("", "", [0, 0, 0]),
        ("unknown", "N/A", [0, 0, 0]),
        ("30", "unseen", [0, 0, 0]),
    ],
)
def test_values_are_encoded_with_training_statistics(encoder, age, sex, expected):
    assert encode_row(encoder, age, sex) == expected


def test_column_with_no_training_value_is_encoded_as_finite():
    encoder = CovariateEncoder.fit({"age": np.array([np.nan]), "sex": np.array([""])})
    assert np.isfinite(encode_row(encoder, "30", "f")).all()


def test_text_in_numeric_column_is_rejected(encoder):
    with pytest.raises(DermprepError, match="age is numeric, but is '>90' for a"):
        encode_row(encoder, ">90", "f")


def test_unseen_category_is_described(encoder):
    (note,) = encoder.describe_unseen_categories({"age": np.array([np.nan, 1]), "sex": np.array(["male", ""])})
    assert note.startswith("1 images have a value of sex")


def test_column_names_are_split_and_deduplicated():
    assert list_column_names(["age, sex", "site", "age,"]) == ["age", "sex", "site"]


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(LABELS, id="copy"),
        pytest.param(np.unique(LABELS, return_inverse=True)[1].astype(float), id="numeric code"),
        pytest.param(np.where(np.isin(LABELS, ["mel", "bcc"]), "malignant", "benign"), id="merged"),
        pytest.param(LABELS + np.where(NOISE < 0.5, " a", " b"), id="subdivided"),
        pytest.param(np.where(NOISE < 0.02, "nv", LABELS), id="with errors"),
        pytest.param(np.where(NOISE < 0.5, "", LABELS), id="half blank"),
        pytest.param(np.where(LABELS == "mel", NOISE, np.nan), id="recorded for one label"),
    ],
)
def test_column_that_restates_label_is_rejected(column):
    with pytest.raises(DermprepError, match="`covariates='other'` restates the label"):
        check_covariates({"other": column}, [LABELS], np.arange(300))


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(NOISE + (LABELS == "mel"), id="predictive number"),
        pytest.param(np.where((LABELS == "nv") ^ (NOISE < 0.1), "a", "b"), id="predictive category"),
        pytest.param(np.where(NOISE < 0.005, "a", "b"), id="rare category"),
        pytest.param(np.full(300, "a"), id="constant"),
    ],
)
def test_other_column_is_accepted(column):
    check_covariates({"other": column}, [LABELS], np.arange(300))


@pytest.fixture
def entries():
    for seed, name in enumerate("ab"):
        write_pair(f"images/{name}.jpg", None, seed)
    return list_images("images")[0]


def test_table_rows_are_matched_by_image_name(entries):
    path = write_file("table.csv", "Age;File\n50;b.jpg\n7;other.jpg\n40;a.jpg")
    assert read_covariate_table(path, entries, ["age"]) == ({"age": ["40", "50"]}, {})


def test_image_without_row_has_error(entries):
    path = write_file("table.csv", "image,age\na,40")
    assert read_covariate_table(path, entries, ["age"])[1] == {"b": "it has no row in table.csv"}


@pytest.mark.parametrize(
    ("content", "message"), [("image,sex\na,f", "has no column age"), ("image,age\nc,40", "names the images")]
)
def test_unusable_table_is_rejected(entries, content, message):
    with pytest.raises(DermprepError, match=message):
        read_covariate_table(write_file("table.csv", content), entries, ["age"])
