"""`classify` with `fine_tune`, from training to scoring and export. The encoder is tiny, and its weights are random."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dermprep.model import apply_classifier, classify, evaluate, export, load
from dermprep.model.classification import fit
from dermprep.model.classification.classifier import load_classifier
from dermprep.model.classification.network import load_network
from dermprep.model.classification.onnx_export import ClassifierModule
from dermprep.model.inference.onnx_backend import OnnxBackend
from dermprep.model.training.fine_tuning import ClassifierRun
from dermprep.model.training.loop import TrainingLoop
from dermprep.pipeline import DermprepError, open_store
from tests.helpers import read_csv, write_file, write_tiny_encoder
from tests.model.classification.helpers import TINTS, build_tinted_store
from tests.pipeline.store.helpers import use_temporary_directory

OPTIONS = {"fine_tune": True, "epochs": 4, "batch_size": 8, "learning_rate": 0.01, "device": "cpu"}
MULTICLASS_OPTIONS = {"multiclass": True, "covariates": "age,sex", "split": "test"}


@pytest.fixture(scope="module", autouse=True)
def skip_report():
    """The report takes longer than the training, and is the same for every classifier."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "write_report", lambda *arguments: None)
        yield


@pytest.fixture(scope="module")
def study(client, tmp_path_factory):
    """A multiclass classifier with covariates from one split, and a cross-validated binary one."""
    with use_temporary_directory(tmp_path_factory) as directory:
        store = build_tinted_store(client)
        encoder = write_tiny_encoder()
        options = OPTIONS | encoder | {"weights": directory / encoder["weights"]}
        results = {
            "multiclass": classify(store, "multiclass", **MULTICLASS_OPTIONS, **options),
            "binary": classify(store, "binary", folds=2, **options),
        }
        for name in results:
            apply_classifier(name, f"{name}.csv", store=store)
    return SimpleNamespace(directory=directory, store=store, options=options, results=results)


def read_probabilities(path, ids):
    """Return the (ids, labels) probabilities in the table at `path`."""
    rows = {row["id"]: row for row in read_csv(path)}
    return np.array([[float(rows[image_id][f"probability_{label}"] or "nan") for label in TINTS] for image_id in ids])


def read_run_ids(path):
    images = ClassifierRun.from_directory(path).read_images()
    return [{image.id for image in part} for part in (images.train, images.validation)]


def get_lesions(ids):
    return {int(image_id) // 2 for image_id in ids}


@pytest.mark.parametrize("name", ["multiclass", "binary"])
def test_network_learns_the_labels(study, name):
    assert study.results[name]["balanced_accuracy"] > 0.8


@pytest.mark.parametrize(("name", "expected"), [("multiclass", ["final"]), ("binary", ["final", "fold-1", "fold-2"])])
def test_each_training_leaves_records_and_no_weights(study, name, expected):
    paths = sorted(study.directory.glob(f"{name}/training/*/log.csv"))
    assert [path.parent.name for path in paths] == expected
    assert {len(read_csv(path)) for path in paths} == {OPTIONS["epochs"]}
    assert [path.name for path in study.directory.glob(f"{name}*/**/*.safetensors")] == ["network.safetensors"]
    assert not (study.directory / f"{name}.training").exists()


@pytest.mark.parametrize("fold", ["1", "2"])
def test_no_lesion_is_in_two_of_training_calibration_and_test(study, fold):
    test_ids = [row["id"] for row in read_csv(study.directory / "binary/scores.csv") if row["fold"] == fold]
    parts = [*read_run_ids(study.directory / f"binary/training/fold-{fold}"), test_ids]
    assert sorted(lesion for ids in parts for lesion in get_lesions(ids)) == list(range(24))


def test_saved_classifier_repeats_the_held_out_probabilities(study):
    ids = [row["id"] for row in read_csv(study.directory / "multiclass/scores.csv")]
    expected = read_probabilities(study.directory / "multiclass/scores.csv", ids)
    assert read_probabilities(study.directory / "multiclass.csv", ids) == pytest.approx(expected, abs=1e-3)


def test_image_files_score_as_their_store(study):
    source = study.directory / "data"
    apply_classifier(study.directory / "multiclass", "s.csv", photographs=source / "images", table=source / "table.csv")
    ids = open_store(study.store).ids
    expected = read_probabilities(study.directory / "multiclass.csv", ids)
    assert read_probabilities("s.csv", ids) == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_store_with_other_preprocessing_is_refused(study, build_store):
    store = build_store(study.directory / "data", aspect="pad", outputs="rgb").store
    with pytest.raises(DermprepError, match="`aspect=` is pad"):
        apply_classifier(study.directory / "binary", "scores.csv", store=store)


def test_weights_of_another_classifier_are_refused(study):
    shutil.copytree(study.directory / "binary", "model")
    shutil.copy(study.directory / "multiclass/network.safetensors", "model")
    with pytest.raises(DermprepError, match="is from another classifier"):
        apply_classifier("model", "scores.csv", store=study.store)


def test_run_records_are_refused_as_a_segmentation_run(study):
    with pytest.raises(DermprepError, match="is a classification run"):
        evaluate(study.directory / "binary/training/final", study.store)


class TestInterruptedTraining:
    @pytest.fixture
    def fit_classifier(self, study, monkeypatch):
        """A function that repeats the multiclass study in ``model``, which was interrupted after one epoch."""

        def fit_classifier(**options):
            return classify(study.store, "model", **MULTICLASS_OPTIONS, **study.options | options)

        def interrupt_training(loop, epoch, stage):
            record_epoch(loop, epoch, stage)
            raise KeyboardInterrupt

        record_epoch = TrainingLoop._record_epoch
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(TrainingLoop, "_record_epoch", interrupt_training)
            fit_classifier()
        return fit_classifier

    def test_resumed_classifier_equals_uninterrupted_one(self, study, fit_classifier):
        (first_epoch,) = read_csv("model.training/final/log.csv")
        fit_classifier(resume=True)
        assert read_csv("model/training/final/log.csv")[0] == first_epoch  # its duration too, so it was not repeated
        for name in ("network.safetensors", "scores.csv"):
            assert Path("model", name).read_bytes() == (study.directory / "multiclass" / name).read_bytes()

    def test_other_files_in_training_directory_are_kept(self, fit_classifier):
        path = write_file("model.training/final/notes.txt", "notes")
        fit_classifier(resume=True)
        assert list(Path("model.training/final").iterdir()) == [Path(path)]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({}, "Add `resume=True`"),
            ({"resume": True, "epochs": 9}, "`epochs=` was 4, and is now 9"),
            ({"resume": True, "exclude": "bcc"}, "the images, their labels or folds"),
        ],
    )
    def test_other_options_are_refused(self, fit_classifier, options, message):
        with pytest.raises(DermprepError, match=message):
            fit_classifier(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "`epochs=3` needs `fine_tune=True`"),
        ({"fine_tune": True, "features": "combined"}, "`features='combined'` has no effect with `fine_tune=True`"),
        ({"fine_tune": True, "epochs": 0}, "`epochs=0` must be above 0"),
        ({"fine_tune": True, "input_size": 50}, "`input_size=50` must be a multiple of 32"),
    ],
)
def test_invalid_option_is_named(study, options, message):
    with pytest.raises(DermprepError, match=message):
        classify(study.store, "model", **options)


class TestExport:
    @pytest.fixture(scope="class")
    @staticmethod
    def onnx_path(study):
        return export(study.directory / "multiclass", study.directory / "model.onnx")

    def test_graph_repeats_the_probabilities_of_apply_classifier(self, study, onnx_path):
        session = OnnxBackend(onnx_path.read_bytes(), 1).session
        metadata = json.loads(session.get_modelmeta().custom_metadata_map["dermprep_classifier"])
        store = open_store(study.store)
        rows = [row for row in read_csv(study.directory / "multiclass.csv") if not row["warning"]]
        ids = [row["id"] for row in rows]
        inputs = {
            "rgb": np.stack([store.read("rgb", image_id) for image_id in ids]).astype(np.float32) / 255,
            "covariate_age": np.array([row["age"] or "nan" for row in rows], np.float32),
            "covariate_sex": np.array([["", *metadata["covariates"]["sex"]].index(row["sex"]) - 1 for row in rows]),
        }
        probabilities, is_outlier = session.run(["probabilities", "is_outlier"], inputs)
        assert metadata["labels"] == list(TINTS)
        assert probabilities == pytest.approx(read_probabilities(study.directory / "multiclass.csv", ids), abs=1e-3)
        assert not is_outlier.any()

    def test_binary_module_repeats_the_scores_of_apply_classifier(self, study):
        classifier, directory = load_classifier(study.directory / "binary")
        rows = [row for row in read_csv(study.directory / "binary.csv") if not row["warning"]]
        rgb = torch.tensor(np.stack([open_store(study.store).read("rgb", row["id"]) for row in rows[:6]])) / 255
        probabilities, scores, _ = ClassifierModule(load_network(classifier, directory, "cpu"), classifier.model)([rgb])
        for name, actual in (("probability", probabilities), ("score", scores)):
            assert actual[:, 0].tolist() == pytest.approx([float(row[name]) for row in rows[:6]], abs=1e-3)

    def test_file_is_refused_as_a_segmenter(self, onnx_path):
        with pytest.raises(DermprepError, match="is a classifier"):
            load(onnx_path)

    def test_segmentation_option_is_refused(self, study):
        with pytest.raises(DermprepError, match="`flips=False` has no effect"):
            export(study.directory / "binary", "model.onnx", flips=False)
