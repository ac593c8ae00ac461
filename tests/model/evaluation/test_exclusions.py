"""Images and patients of a model's training set are excluded from its evaluation."""

import shutil

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate, predict, train
from dermprep.pipeline import DermprepError, build
from dermprep.pipeline.images.synthetic import generate_lesion, write_lesions
from tests.helpers import write_file, write_pair
from tests.model.evaluation.helpers import TINY_RECIPE, build_clinic_store, generate_truth, list_scored_ids

EXTERNAL_IDS_WITH_PATIENTS = ["smith10", "smith11", "smith12", "smith13"]


def evaluate_run(clinics, store_name, **options):
    return evaluate(clinics / "run", clinics / f"{store_name}.zarr", out="scores.csv", **options).summary


@pytest.fixture
def hide_training_store(clinics):
    moved_path = (clinics / "internal.zarr").rename(clinics / "moved.zarr")
    yield
    moved_path.rename(clinics / "internal.zarr")


@pytest.mark.parametrize(
    ("split", "keep_patients", "expected_ids"),
    [("test", False, ["smith4"]), ("test", True, ["smith3", "smith4"]), ("train", False, ["smith0", "smith1"])],
)
def test_scored_images_of_training_store(clinics, split, keep_patients, expected_ids):
    store = clinics / "internal.zarr"
    assert list_scored_ids(clinics / "run", store, split, keep_patients=keep_patients) == expected_ids


def test_excluded_patient_is_reported(clinics):
    assert "trained on their patient or lesion (1): smith3" in evaluate_run(clinics, "internal")["notes"][0]


@pytest.mark.usefixtures("hide_training_store")
@pytest.mark.parametrize(("keep_patients", "expected_ids"), [(False, ["smith12"]), (True, EXTERNAL_IDS_WITH_PATIENTS)])
def test_scored_images_of_external_store_when_training_store_is_missing(clinics, keep_patients, expected_ids):
    assert list_scored_ids(clinics / "run", clinics / "external.zarr", keep_patients=keep_patients) == expected_ids


def test_validation_image_is_excluded_from_external_store(clinics):
    assert "Excluded, because the run was validated on them (1): smith2." in evaluate_run(clinics, "external")["notes"]


def test_store_with_only_training_patients_is_rejected(clinics, client):
    with pytest.raises(DermprepError, match="`keep_patients=True`"):
        list_scored_ids(clinics / "run", build_clinic_store("data", [(10, "", "ann")], client), "all")


def test_metrics_without_overlap_equal_metrics_with_exclusions(clinics):
    summary = evaluate_run(clinics, "internal", keep_patients=True)
    expected_jaccard = evaluate_run(clinics, "internal")["jaccard"]
    assert (summary["images"], summary["without_overlap"]["jaccard"]) == (2, expected_jaccard)


def test_metrics_without_overlap_are_absent_when_nothing_overlaps(clinics):
    assert "without_overlap" not in evaluate_run(clinics, "internal")


def test_flipped_rotated_or_resized_training_image_is_excluded(build_store):
    for seed, split in enumerate(["train", "train", "train", "val"]):
        rgb, mask = generate_lesion(seed)
        write_file(f"data/{split}/{seed}.png", rgb)
        write_file(f"data/{split}/{seed}_mask.png", mask)
    transforms = {0: np.fliplr, 1: np.rot90, 2: lambda x: np.asarray(Image.fromarray(x).resize((200, 150))), 9: np.copy}
    for seed, transform in transforms.items():
        for suffix, pixels in zip((".jpg", "_mask.png"), generate_lesion(seed), strict=True):
            image = Image.fromarray(np.ascontiguousarray(transform(pixels)))
            image.save(write_file(f"external/copy{seed}{suffix}", b""), quality=92)
    train(build_store(size=64).store, "run", **TINY_RECIPE)
    assert list_scored_ids("run", build_store("external", "external.zarr", size=64).store, "all") == ["copy9"]


class TestPublishedDataset:
    """The run is trained on a miniature ISIC 2017, whose test split repeats a training and a validation image."""

    @pytest.fixture(scope="class")
    @classmethod
    def directory(cls, client, tmp_path_factory):
        directory = tmp_path_factory.mktemp("isic")
        for split_index, (split, seeds) in enumerate(
            [("Training", [0, 1]), ("Validation", [2]), ("Test_v2", [0, 2, 3])]
        ):
            for seed in seeds:
                prefix, name = f"{directory}/data/ISIC-2017_{split}", f"ISIC_{split_index:03}{seed:04}"
                write_pair(f"{prefix}_Data/{name}.jpg", f"{prefix}_Part1_GroundTruth/{name}_segmentation.png", seed)
        store = build("isic2017", directory / "data", directory / "store.zarr", size=32, client=client).store
        train(store, directory / "run", **TINY_RECIPE)
        return directory

    def test_whole_split_is_scored_and_also_without_duplicates(self, directory):
        summary = evaluate(directory / "run", directory / "store.zarr").summary
        assert (summary["images"], summary["without_overlap"]["images"]) == (3, 1)

    def test_isic_id_is_excluded_despite_different_pixels(self, directory, build_store):
        for seed, name in enumerate(["ISIC_0000001", "other"], 10):
            write_pair(f"data/{name}.jpg", f"data/{name}.png", seed)
        assert list_scored_ids(directory / "run", build_store().store, "all") == ["other"]


def test_other_id_with_different_pixels_is_not_excluded(clinics, build_store):
    write_pair("data/smith0.jpg", "data/smith0.png", 20)
    assert list_scored_ids(clinics / "run", build_store().store, "all") == ["smith0"]


def test_external_store_without_groups_is_scored_without_training_images(build_store, trained_run, tmp_path):
    build_store(write_lesions(tmp_path / "data", 12, first_seed=70, height=60, width=80))
    summary = evaluate(trained_run, "store.zarr", "all", out="scores.csv").summary
    assert 0 < summary["left_out"] <= 10
    assert (
        sum(means["images"] for means in summary["by_size"].values()) == summary["images"] == 12 - summary["left_out"]
    )
    assert any("No patient groups" in note for note in summary["notes"])


def test_fine_tuning_does_not_validate_on_inherited_images_or_patients(clinics, client):
    rows = [(10, "train", "eve"), (1, "val", ""), (11, "val", "ann"), (12, "val", "flo")]
    (run,) = train(build_clinic_store("data", rows, client), "run", init=clinics / "run", epochs=1, device="cpu").runs
    assert [image.id for image in run.read_images().validation] == ["smith12"]


def test_run_directory_contains_no_patient_id(clinics):
    assert "ann" not in (clinics / "run/images.json").read_text()


@pytest.mark.parametrize("text", ["smith", "ann", "internal"])
def test_training_set_in_mask_directory_contains_no_id_or_path(clinics, text):
    directory = predict(clinics / "run", clinics / "external/smith12.jpg", "masks").out
    assert text not in next(directory.glob(".dermprep-model-*")).read_text()


def test_masks_exclude_training_set_without_run_or_user_state(clinics, monkeypatch, tmp_path):
    predict(shutil.copytree(clinics / "run", "run"), clinics / "external", "masks")
    shutil.rmtree("run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other user"))
    assert list_scored_ids("masks", clinics / "external.zarr", lesion="bright") == ["smith12"]


def test_masks_copied_without_hidden_files_exclude_training_set(clinics):
    predict(clinics / "run", clinics / "external", "masks")
    shutil.copytree("masks", "copy", ignore=shutil.ignore_patterns(".*"))
    assert list_scored_ids("copy", clinics / "external.zarr", lesion="bright") == ["smith12"]


def test_keep_patients_applies_to_masks(clinics):
    predict(clinics / "run", clinics / "external", "masks")
    ids = list_scored_ids("masks", clinics / "external.zarr", lesion="bright", keep_patients=True)
    assert ids == EXTERNAL_IDS_WITH_PATIENTS


def test_masks_of_other_tool_are_also_scored_without_training_patients(clinics, run_cli):
    write_file("masks/smith3.png", generate_truth(3))
    write_file("masks/smith4.png", np.zeros((48, 64), bool))
    lines = run_cli("evaluate", "masks", "--store", clinics / "internal.zarr").stdout.splitlines()
    assert next(line for line in lines if line.startswith("without overlap")).split()[2:4] == ["1", "0.0000"]
