"""A run that was trained with a crop, a step and padding, through `predict`, `evaluate`, ONNX and `prep export`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep import model, pipeline
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.synthetic import generate_lesion, write_lesions
from tests.helpers import write_file

CROP_LEFT = 35


def crop_left_part(rgb):
    return np.s_[:, CROP_LEFT * rgb.shape[1] // 80 :]


STEPS = ["color-constancy", crop_left_part]


@pytest.fixture(scope="module")
def root(client, tmp_path_factory):
    root = tmp_path_factory.mktemp("preprocessed")
    source = write_lesions(root / "data", 40, height=60, width=80)
    pipeline.build("folder", source, root / "a.zarr", size=32, preprocess=STEPS, aspect="pad", client=client)
    options = {"recipe": "scratch", "width": 4, "epochs": 12, "batch_size": 4, "learning_rate": 0.02, "device": "cpu"}
    model.train(root / "a.zarr", root / "run", **options)
    return root


@pytest.fixture(scope="module")
def evaluation(root):
    return model.evaluate(root / "run", root / "a.zarr", out=root / "scores.csv")


def read_jaccards(evaluation):
    return {row["id"]: row["jaccard"] for row in evaluation.table}


def test_run_segments_the_kept_part(root, evaluation):
    truths = [sample.read_native_mask().to_array()[:, CROP_LEFT:] > 0 for sample in evaluation.samples]
    masks = [mask.to_array()[:, CROP_LEFT:] > 0 for mask in evaluation.masks]
    assert np.logical_and(truths, masks).sum() / np.logical_or(truths, masks).sum() > 0.7


def test_cropped_lesion_counts_as_missed(evaluation):
    for sample, mask, row in zip(evaluation.samples, evaluation.masks, evaluation.table, strict=True):
        truth = sample.read_native_mask().to_array() > 0
        assert not mask.to_array()[:, :CROP_LEFT].any()
        assert row["sensitivity"] == (truth & (mask.to_array() > 0)).sum() / truth.sum()


def test_predicted_files_score_as_the_run(root, evaluation):
    model.predict(root / "run", root / "data/images", "masks", preprocess=crop_left_part)
    assert read_jaccards(model.evaluate("masks", root / "a.zarr")) == read_jaccards(evaluation)


def test_probabilities_are_zero_outside_crop(root):
    prediction = model.load(root / "run", preprocess=STEPS).predict(generate_lesion(0, 60, 80)[0])
    assert prediction.probabilities.any(axis=0).tolist() == [column >= CROP_LEFT for column in range(80)]


def test_onnx_file_repeats_steps(root):
    rgb = generate_lesion(0, 60, 80)[0]
    paths = root / "run", model.export(root / "run", "run.onnx")
    expected, actual = (model.load(path, preprocess=STEPS).predict(rgb).probabilities for path in paths)
    assert np.abs(actual - expected).max() < 2e-3


def test_run_does_not_import_its_step(root):
    with pytest.raises(DermprepError, match=r"never import code.*crop_left_part"):
        model.load(root / "run")


def test_step_that_run_lacks_is_rejected(root):
    with pytest.raises(DermprepError, match="trained without the step remove-hair"):
        model.load(root / "run", preprocess=[*STEPS, "remove-hair"])


class TestStoreOfAnotherSize:
    @pytest.fixture
    def store(self, root, build_store):
        shutil.copytree(root / "data", "data")
        return build_store(size=48, outputs="rgb", seed=1).store

    def test_scores_equal_those_of_training_store(self, root, store, evaluation):
        actual = read_jaccards(model.evaluate(root / "run", store, "all", preprocess=STEPS, out="scores.csv"))
        assert actual == pytest.approx(read_jaccards(evaluation))  # the training and validation images are excluded

    def test_missing_source_is_named(self, root, store):
        Path("data").rename("moved")
        with pytest.raises(DermprepError, match=r"not the inputs of.*Pass their `source=`"):
            model.evaluate(root / "run", store, "all", preprocess=STEPS)

    def test_changed_image_is_rejected(self, root, store, evaluation):
        write_file(f"data/images/{evaluation.table[0]['id']}.jpg", generate_lesion(99, 60, 80)[0])
        with pytest.raises(DermprepError, match="has changed since the store was built"):
            model.evaluate(root / "run", store, "all", preprocess=STEPS)


def test_valid_target_is_zero_on_padding(root):
    valid = model.StoreDataset(root / "a.zarr", targets="valid")[0][1]
    assert valid.mean(dim=(0, 1)).tolist() == [0] * 4 + [1] * 24 + [0] * 4


def test_export_omits_padding(root):
    pipeline.export(root / "a.zarr", "exported")
    assert {Image.open(path).size for path in Path("exported").rglob("*.png")} == {(24, 32)}


def test_masks_of_exported_images_are_scored_in_original_frame(root):
    pipeline.export(root / "a.zarr", "exported")
    masks = model.evaluate("exported/test/masks", root / "a.zarr").masks
    assert not np.any([mask.to_array()[:, :CROP_LEFT] for mask in masks])


def test_preview_has_a_column_for_originals(root, run_cli):
    run_cli("prep", "preview", "--store", root / "a.zarr", "--count", 1, "--out", "preview.svg")
    assert "Original" in Path("preview.svg").read_text()
