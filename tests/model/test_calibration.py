import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from dermprep.model import Prediction, calibrate, evaluate, train
from dermprep.model.calibration import TuningSet, get_default_post_processing, select_candidate, tune_post_processing
from dermprep.model.data.samples import create_samples
from dermprep.model.runs.run import Run
from dermprep.pipeline import DermprepError, open_store
from dermprep.pipeline.masks.segmentation import Segmentation
from tests.helpers import read_tree
from tests.model.evaluation.helpers import build_clinic_store
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.helpers import ONE_EPOCH, build_loose_mask_store, enter_temporary_directory, train_tiny


@pytest.mark.parametrize(
    ("jaccards", "expected"),
    [([0.9, 0.72, 0.8], 0), ([0.83, 0.82, 0.81], 1)],
    ids=["within standard error", "beyond standard error"],
)
def test_candidate_is_selected_only_for_significant_gain(jaccards, expected):
    assert select_candidate(np.column_stack([[0.8] * 3, jaccards])) == expected


@pytest.fixture
def lesion_samples(lesion_store):
    return create_samples(open_store(lesion_store), range(24))


def tune_on_maps(lesion_samples, maps, tta_maps, group_ids=range(24)):
    maps_by_flips = {False: np.array(maps)[:, None], True: np.array(tta_maps)[:, None]}
    masks = [sample.read_native_mask() for sample in lesion_samples]
    return tune_post_processing(
        TuningSet(
            [Segmentation.from_masks([mask]) for mask in masks],
            [sample.frame for sample in lesion_samples],
            maps_by_flips,
            np.array(group_ids),
        )
    )


def create_blurred_maps(lesion_samples, contour_probability=0.5):
    """Return probability maps that cross `contour_probability` at the true contour."""
    masks = np.array([sample.read_output("mask") for sample in lesion_samples], float)
    return ndimage.gaussian_filter(masks, (0, 1.5, 1.5)) ** np.log2(1 / contour_probability)


@pytest.mark.parametrize("contour_probability", [0.2, 0.7])
def test_tuned_threshold_is_probability_at_contour(lesion_samples, contour_probability):
    maps = create_blurred_maps(lesion_samples, contour_probability)
    assert tune_on_maps(lesion_samples, maps, maps).threshold == pytest.approx(contour_probability, abs=0.11)


@pytest.mark.parametrize(("tta_shift", "expected"), [(0, True), (4, False)])
def test_tta_is_kept_unless_it_lowers_jaccard(lesion_samples, tta_shift, expected):
    maps = create_blurred_maps(lesion_samples)
    assert tune_on_maps(lesion_samples, maps, np.roll(maps, tta_shift, axis=1)).flips == expected


@pytest.mark.parametrize("artifact_probability", [0, 0.7])
def test_cleanup_keeps_largest_region(lesion_samples, artifact_probability):
    maps = create_blurred_maps(lesion_samples)
    maps[:, :2, :2] = artifact_probability
    assert tune_on_maps(lesion_samples, maps, maps).cleanup == "largest"


@pytest.mark.parametrize(("peak", "expects_empty_mask"), [(1.0, True), (0.9, False)])
def test_low_peak_is_rejected_only_if_validation_peaks_are_high(lesion_samples, peak, expects_empty_mask):
    maps = [peak * sample.read_output("mask").astype(np.float32) for sample in lesion_samples]
    post_processing = tune_on_maps(lesion_samples, maps, maps)
    assert (
        Prediction(maps[0][None] * 0.9, post_processing, lesion_samples[0].frame).rle_mask.area == 0
    ) == expects_empty_mask


def test_patient_with_many_images_does_not_decide_threshold(lesion_store):
    lesion_samples = create_samples(open_store(lesion_store), range(60))
    maps = [sample.read_output("mask") * (0.4 if index < 40 else 1.0) for index, sample in enumerate(lesion_samples)]
    assert tune_on_maps(lesion_samples, maps, maps, [0] * 40 + list(range(1, 21))).threshold == 0.5


def test_run_with_one_validation_patient_is_not_tuned(client, monkeypatch):
    store = build_clinic_store("data", [(0, "train", "p0"), *((seed, "val", "p1") for seed in range(1, 21))], client)
    monkeypatch.delattr(TuningSet, "from_network")
    assert train_tiny(store).runs[0].post_processing == get_default_post_processing(True)


@pytest.fixture(scope="module")
def loose_store(client, tmp_path_factory):
    return build_loose_mask_store(tmp_path_factory.mktemp("loose"), client)


@pytest.fixture(scope="module")
def calibration_result(trained_run, loose_store, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory) as directory:
        return calibrate(trained_run, loose_store, out=directory / "calibrated", count=5)


@pytest.fixture(scope="module")
def calibrated_evaluation(calibration_result, loose_store, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory):
        return evaluate(calibration_result["run"], loose_store, "all")


def test_gain_is_significant_over_all_masks(calibration_result):
    assert calibration_result["low"] > 0.02
    assert calibration_result["held_out"] == 24


def test_command_prints_result_and_keeps_original_run(trained_run, loose_store, calibration_result, run_cli):
    original_files = read_tree(trained_run)
    result = run_cli("calibrate", trained_run, "--store", loose_store, "--count", 5, "--out", "new", "--json")
    assert json.loads(result.stdout) == calibration_result | {"run": "new"}
    assert read_tree(trained_run) == original_files


def test_calibration_patients_are_excluded_from_scores(calibration_result, calibrated_evaluation):
    patients = {int(image_id) // 2 for image_id in calibration_result["used"]}
    assert len(patients) == 5
    assert calibrated_evaluation.summary["left_out"] == 10
    assert patients.isdisjoint(int(row["id"]) // 2 for row in calibrated_evaluation.table)


def test_calibrated_run_scores_higher(trained_run, loose_store, calibrated_evaluation):
    original = evaluate(trained_run, loose_store, "all", out="original.csv")
    assert calibrated_evaluation.summary["jaccard"] > original.summary["jaccard"] + 0.02


def test_training_images_are_refused(trained_run, lesion_store):
    with pytest.raises(DermprepError, match="not trained on"):
        calibrate(trained_run, lesion_store, "train", "new")
    assert not Path("new").exists()


def test_non_empty_output_directory_is_refused(trained_run, lesion_store):
    with pytest.raises(DermprepError, match="new or empty directory"):
        calibrate(trained_run, lesion_store, "test", trained_run)


def test_fine_tuning_inherits_calibration_images(calibration_result, loose_store):
    (run,) = train(loose_store, "run", init=calibration_result["run"], **ONE_EPOCH).runs
    assert {image.id for image in run.read_images().inherited} > set(calibration_result["used"])


def test_repeated_fine_tuning_keeps_calibration_that_fits(calibration_result, loose_store):
    for init, out in ((calibration_result["run"], "first"), ("first", "second")):
        train(loose_store, out, init=init, learning_rate=1e-6, **ONE_EPOCH)
    assert Run.from_directory("second").post_processing == Run.from_directory(calibration_result["run"]).post_processing


def test_fine_tuning_reports_calibration_that_no_longer_fits(calibration_result, lesion_store, run_cli):
    result = run_cli(
        "train", "--store", lesion_store, "--init", calibration_result["run"], "--epochs", 1, "--out", "run"
    )
    assert "is not kept" in result.stderr
