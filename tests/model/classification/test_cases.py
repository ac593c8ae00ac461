import numpy as np
import pytest

from dermprep.model.classification.cases import (
    choose_classes,
    choose_multiclass_classes,
    create_group_folds,
    drop_rare_targets,
)
from dermprep.pipeline import DermprepError
from tests.model.classification.helpers import create_array_cases

GROUP_IDS = np.arange(60) // 3
IS_POSITIVE = GROUP_IDS < 6
AMBIGUOUS_LABELS = ["melanoma?", "suspected melanoma", "malignant", "xyz"]


@pytest.fixture
def folds():
    return create_group_folds(IS_POSITIVE, GROUP_IDS, 5, 0)


def test_folds_test_each_image_once(folds):
    assert (np.sum([test_mask for _, test_mask in folds], axis=0) == 1).all()


def test_folds_keep_groups_together(folds):
    for train_mask, test_mask in folds:
        assert set(GROUP_IDS[train_mask]).isdisjoint(GROUP_IDS[test_mask])


def test_folds_test_both_classes(folds):
    for _, test_mask in folds:
        assert set(IS_POSITIVE[test_mask]) == {False, True}


@pytest.mark.parametrize(
    ("positive", "negative", "excluded"),
    [
        (["mel"], ["nv", "bkl", "akiec"], ["unk"]),
        (["melanoma, nos", "nodular melanoma", "melanoma metastasis"], ["melanocytic nevus", "non-melanoma"], ["n/a"]),
        (["malignant"], ["benign"], ["indeterminate"]),
        (["1"], ["0"], ["-1"]),
    ],
)
def test_common_label_spellings_are_recognized(positive, negative, excluded):
    classes = choose_classes([*positive, *negative, *excluded], None, None, "store")
    assert (classes.positive, classes.negative) == (set(positive), set(negative))


@pytest.mark.parametrize("label", AMBIGUOUS_LABELS)
def test_ambiguous_label_is_rejected(label):
    with pytest.raises(DermprepError, match=r"not clear.*`positive=`.*`negative=`"):
        choose_classes(["melanoma", "nevus", label], None, None, "store")


@pytest.mark.parametrize("label", AMBIGUOUS_LABELS)
def test_ambiguous_label_is_excluded_by_explicit_negative(label):
    assert choose_classes(["melanoma", "nevus", label], None, "nevus", "store").negative == {"nevus"}


@pytest.mark.parametrize("label", AMBIGUOUS_LABELS)
def test_ambiguous_label_is_accepted_as_explicit_positive(label):
    classes = choose_classes(["melanoma", "nevus", label], ["melanoma", label], None, "store")
    assert classes.positive == {"melanoma", label}


def test_rare_label_of_patients_with_several_labels_is_in_every_fold():
    group_ids = np.arange(120) // 4
    labels = np.random.default_rng(0).integers(0, 2, 120) * 2
    labels[:20:4] = 1
    cases = create_array_cases(np.eye(3, dtype=bool)[labels], group_ids, is_multiclass=True)
    folds = create_group_folds(cases.strata, group_ids, 5, 0)
    assert [np.sum(labels[test_mask] == 1) for _, test_mask in folds] == [1] * 5


def test_multiclass_classes_omit_unknown_and_excluded_labels():
    classes = choose_multiclass_classes(["MEL", "nv", "UNK", "", "df"], "DF", "store")
    assert classes.negative == {"mel", "nv"}


def test_multiclass_label_has_its_most_common_spelling():
    assert choose_multiclass_classes(["mel", "MEL", "MEL", "nv"], None, "store").spellings["mel"] == "MEL"


@pytest.mark.parametrize(("exclude", "message"), [("nv", "two or more labels"), ("bcc", "has no label bcc")])
def test_invalid_excluded_label_is_rejected(exclude, message):
    with pytest.raises(DermprepError, match=message):
        choose_multiclass_classes(["mel", "nv"], exclude, "store")


def test_images_of_dropped_class_are_excluded_with_a_note():
    cases = create_array_cases(np.eye(3, dtype=bool)[[0] * 5 + [1] * 2 + [2] * 5], is_multiclass=True)
    cases, (note,) = drop_rare_targets(cases, 5)
    assert (len(cases), cases.target_names, note[-6:]) == (10, ("a", "c"), "b (2).")
