import numpy as np
import pytest

from dermprep.model import classify
from dermprep.pipeline import DermprepError, open_store
from tests.helpers import read_csv, write_pair, write_tiny_encoder, write_two_class_source


def test_separable_classes_have_high_auc(classification):
    assert classification["auc"] > 0.95


def test_interval_contains_auc(classification):
    low, high = classification["intervals"]["auc"]
    assert low <= classification["auc"] <= high


def test_result_counts_images_and_feature_sets(classification):
    assert (classification["images"], len(classification["sets"]), classification["masks"]) == (24, 1, "dataset")


def test_positive_class_and_rest_are_the_confusion_matrix(classification):
    assert (classification["labels"], np.sum(classification["confusion_matrix"], axis=1).tolist()) == (
        ["melanoma", "not melanoma"],
        [12, 12],
    )


def test_split_does_not_change_the_default_features(labeled_store, classification, client):
    assert classify(labeled_store, "out", split="test", client=client)["features"] == classification["features"]


def test_compare_features_validates_each_handcrafted_set(labeled_store, client):
    assert len(classify(labeled_store, "out", compare_features=True, folds=2, repeats=1, client=client)["sets"]) == 5


def test_embedding_computes_no_handcrafted_features(build_store, client):
    store = build_store(write_two_class_source("data", range(8))).store
    classify(store, "out", features="embedding", folds=2, repeats=1, client=client, **write_tiny_encoder())
    assert [name for name in open_store(store).outputs if "features" in name or "embedding" in name] == [
        "lesion_embedding_test_vit"
    ]


def test_multiclass_svm_has_weights_for_each_label(labeled_store, client):
    classify(labeled_store, "out", multiclass=True, features="intuitive", folds=2, client=client)
    assert list(read_csv("out/weights.csv")[0]) == ["feature", "weight_Melanoma", "weight_nevus"]


def test_melanoma_subtypes_are_positive_and_unknown_is_excluded(build_store, client):
    labels = ["nevus", "Melanoma in situ", "BCC", "melanoma", "unknown", "Lentigo maligna"]
    store = build_store(write_two_class_source("data", range(12), labels)).store
    result = classify(store, "classifier", repeats=1, folds=2, client=client)
    assert (result["positives"], result["images"], result["left_out"]) == (6, 10, 2)


def test_store_without_labels_is_rejected(build_store, client):
    write_pair("data/a.jpg", "data/a.png", 0)
    with pytest.raises(DermprepError, match="has no labels"):
        classify(build_store().store, client=client)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "all, corrected"}, "`features='all, corrected'` must be one of"),
        ({"folds": 1}, "`folds=1` must be 2 or more"),
        ({"repeats": 0}, "`repeats=0` must be 1 or more"),
        ({"seed": -1}, "`seed=-1` must be 0 or more"),
        ({"sensitivity": 90}, "`sensitivity=90` must be between 0 and 1"),
        ({"split": "train"}, "`split='train'` must be test or validation"),
        ({"split": "test", "folds": 3}, "`folds=3` has no effect with `split='test'`"),
        ({"split": "test", "hold_out": "site"}, "`split='test'` and `hold_out='site'` are mutually exclusive"),
        ({"segmenter": "run", "masks": "out"}, "`segmenter='run'` and `masks='out'` are mutually exclusive"),
        ({"features": "intuitive", "encoder": "test_vit"}, "`features='intuitive'` has no embedding"),
        ({"features": "intuitive", "lesions": False}, "`features='intuitive'` needs masks"),
        ({"multiclass": True, "positive": ["mel"]}, "`multiclass=True` and `positive='mel'` are mutually exclusive"),
        ({"multiclass": True, "sensitivity": 0.9}, "`multiclass=True` and `sensitivity=0.9` are mutually exclusive"),
        ({"lesions": False, "segmenter": "run"}, "`lesions=False` and `segmenter='run'` are mutually exclusive"),
        ({"split": "test", "compare_features": True}, "`split='test'` and `compare_features=True` are mutually"),
    ],
)
def test_invalid_option_is_rejected_with_its_value(options, message):
    with pytest.raises(DermprepError, match=message):
        classify("store.zarr", **options)
