import pytest

from dermprep.pipeline.datasets.names import is_melanoma, is_not_melanoma


@pytest.mark.parametrize(
    "label",
    [
        "melanoma, not otherwise specified",
        "Malignant melanoma (not further specified)",
        "Melanoma, NOS",
        "melanoma N.O.S.",
        "melanoma, unspecified",
        "melanoma without ulceration",
        "non-ulcerated nodular melanoma",
        "Melanoma Invasive, Acral or Acral-lentiginous",
        "Melanoma Invasive, Blue nevus-like",
        "Melanoma in situ, Recurrent or persistent",
        "Malignant:Malignant melanocytic proliferations (Melanoma):Melanoma Invasive:Melanoma Invasive, Nodular",
    ],
)
def test_melanoma_is_recognized(label):
    assert is_melanoma(label)


@pytest.mark.parametrize(
    "label",
    [
        "Nevus, not otherwise specified",
        "Lentigo NOS",
        "not melanoma, not otherwise specified",
        "Kaposi sarcoma",
        "Trichoblastoma",
        "Malignant epidermal proliferations",
    ],
)
def test_other_diagnosis_is_recognized(label):
    assert is_not_melanoma(label)


@pytest.mark.parametrize(
    "label",
    [
        "suspected melanoma, not otherwise specified",
        "melanoma not excluded",
        "melanoma or nevus",
        "Melanoma in situ, or dysplastic nevus",
        "Melanoma Invasive, suspected",
        "no metastatic melanoma",
        "melanoma-like nevus",
        "melonoma",
        "Atypical melanocytic neoplasm",
    ],
)
def test_uncertain_label_is_in_neither_class(label):
    assert (is_melanoma(label), is_not_melanoma(label)) == (False, False)
