from pathlib import Path

import pytest

from dermprep.model import train
from dermprep.pipeline import DermprepError
from tests.model.evaluation.helpers import build_clinic_store
from tests.model.training.helpers import ONE_EPOCH, enter_temporary_directory, train_tiny


@pytest.fixture(scope="module")
def init_run(client, tmp_path_factory):
    """A run that was trained on the patient p0."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        store = build_clinic_store(directory / "data", [(0, "train", "p0"), (1, "val", "p1")], client)
        return train_tiny(store, directory / "run").folder


def test_fold_scores_exclude_patients_of_init_run(client, init_run):
    rows = [(seed, "train", patient) for seed, patient in enumerate(["p0", "p2", "p3", "p4"], 10)]
    store = build_clinic_store("data", [*rows, (20, "val", "p5")], client)
    trained = train(store, "run", init=init_run, folds=2, **ONE_EPOCH)
    assert sum(summary["images"] for summary in trained.scores) == 3


def test_fold_with_only_patients_of_init_run_is_refused(client, init_run):
    store = build_clinic_store("data", [(10, "train", "p0"), (11, "train", "p2"), (12, "val", "p3")], client)
    with pytest.raises(DermprepError, match="add `keep_patients=True`"):
        train(store, "run", init=init_run, folds=2, **ONE_EPOCH)


def test_fold_with_only_images_of_init_run_is_refused_before_writing(lesion_store, trained_run):
    with pytest.raises(DermprepError, match=r"Omit `init=` or `folds=`\."):
        train(lesion_store, "run", init=trained_run, folds=2, **ONE_EPOCH)
    assert not Path("run").exists()
