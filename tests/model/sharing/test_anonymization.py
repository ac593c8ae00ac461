"""What a shared run records of its images, and which images of another store that still excludes."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from dermprep.model import evaluate, predict, share, train
from dermprep.model.data.leakage import ImageIdentity, find_matching_indices, find_samples_sharing_group
from dermprep.model.data.samples import create_samples
from dermprep.model.evaluation.exclusions import ANONYMIZED_IMAGES_NOTE
from dermprep.model.runs.run import copy_runs
from dermprep.model.sharing.anonymization import anonymize_images
from dermprep.pipeline import open_store
from dermprep.pipeline.images.perceptual_hash import compute_perceptual_hash
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_pair
from tests.model.evaluation.helpers import build_clinic_store, list_scored_ids
from tests.model.training.helpers import ONE_EPOCH

PUBLIC_IDS = {"isic2017": "ISIC_0000012", "pad-ufes-20": "PAT_46_881_939"}


def create_identity(image_id, seed=0, name="original", size=(128, 96)):
    """Identify the lesion `seed` at `size`. The exact digests differ for each `name`."""
    rgb = np.asarray(Image.fromarray(generate_lesion(seed, 96, 128)[0]).resize(size))
    return ImageIdentity(image_id, "train", f"{name} pixels", compute_perceptual_hash(rgb), ("group",), f"{name} file")


@pytest.fixture(scope="module")
def other_store(client, tmp_path_factory):
    """Image 0 of `clinic`, a new image 20 of that patient under another code, and an unrelated image 21."""
    rows = [(0, "test", "x"), (20, "test", "x"), (21, "test", "y")]
    return build_clinic_store(tmp_path_factory.mktemp("other") / "store", rows, client)


@pytest.mark.parametrize(("dataset", "image_id"), [("folder", "7"), ("folder", "PAT_46_881_939"), ("isic2017", "7")])
def test_private_image_keeps_only_exact_digests(dataset, image_id):
    expected = ImageIdentity("", "train", "original pixels", "", (), "original file")
    assert anonymize_images([create_identity(image_id)], [dataset]) == [expected]


def test_isic_id_in_a_private_dataset_keeps_no_hash_or_group():
    (image,) = anonymize_images([create_identity("smith/ISIC_0000012")], ["folder"])
    assert replace(image, public_id_digest="") == ImageIdentity("", "train", "original pixels", "", (), "original file")


@pytest.mark.parametrize("dataset", PUBLIC_IDS)
class TestPublicImage:
    @pytest.fixture
    def references(self, dataset):
        return anonymize_images([create_identity(PUBLIC_IDS[dataset])], [dataset])

    def test_edited_copy_matches_by_id(self, dataset, references):
        images = [create_identity(f"crops/{PUBLIC_IDS[dataset]}_small", 1, "edited"), create_identity("b", 2, "other")]
        assert find_matching_indices(images, references) == {0}

    def test_renamed_and_resized_copy_matches(self, references):
        assert find_matching_indices([create_identity("a", name="copy", size=(100, 75))], references) == {0}

    def test_sharing_again_keeps_the_record(self, references):
        assert anonymize_images(references) == references


def test_other_image_of_a_pad_patient_matches_without_a_table(build_store):
    for seed, name in enumerate(["PAT_46_1_2", "PAT_460_881_939", "46"], 1):
        write_pair(f"data/{name}.jpg", f"data/{name}_mask.png", seed)
    store = open_store(build_store().store)
    references = anonymize_images([create_identity("PAT_46_881_939")], ["pad-ufes-20"])
    related = find_samples_sharing_group(create_samples(store, store.select()), references)
    assert [sample.record.id for sample in related] == ["PAT_46_1_2"]


def test_training_image_and_its_patient_are_excluded(clinic, other_store):
    assert list_scored_ids(clinic.shared, other_store, weights=clinic.weights) == ["smith21"]


def test_evaluation_notes_the_limit_of_exact_digests(clinic, other_store):
    assert ANONYMIZED_IMAGES_NOTE in evaluate(clinic.shared, other_store, weights=clinic.weights).summary["notes"]


def test_training_store_is_scored_as_for_the_original(clinic):
    original = evaluate(clinic.run, clinic.store, "all", out="scores.csv")
    shared = evaluate(clinic.shared, clinic.store, "all", weights=clinic.weights)
    assert {sample.row for sample in shared.overlapping} == {sample.row for sample in original.overlapping}
    assert shared.summary["without_overlap"]["images"] == 2


def test_exclusion_survives_fine_tuning_and_sharing_again(clinic, other_store, client):
    store = build_clinic_store(Path("new"), [(30, "train", "a"), (31, "train", "b"), (32, "validation", "c")], client)
    train(store, "tuned", init=clinic.shared, weights=clinic.weights, **ONE_EPOCH)
    assert list_scored_ids("tuned", other_store) == ["smith21"]
    assert list_scored_ids(share("tuned", "shared"), other_store) == ["smith21"]


def test_exclusion_applies_to_predicted_masks(clinic, other_store):
    copy_runs(clinic.shared, clinic.weights, Path("copy"))
    predict("copy", Path(other_store).with_suffix(""), "masks")
    assert list_scored_ids("masks", other_store, lesion="bright") == ["smith21"]
