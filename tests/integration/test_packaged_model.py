"""The name `pretrained`, with a tiny shared run in place of the packaged model."""

import shutil
from pathlib import Path

import pytest

from dermprep.model import apply_classifier, calibrate, classify, compare, evaluate, load, share, train
from dermprep.model.runs import layout
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import read_tree, write_file, write_tiny_encoder, write_two_class_source
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.helpers import ONE_EPOCH, train_interrupted, train_tiny

pytestmark = pytest.mark.usefixtures("packaged_run")


@pytest.fixture
def new_store(build_store):
    """A store of images that the packaged model was not trained on."""
    return build_store(write_lesions(Path("data"), 12, first_seed=300, height=48, width=64)).store


@pytest.fixture
def assert_package_is_private(packaged_run):
    """Return a function that checks that the package is unchanged, and that no new file has its path."""
    before = read_tree(packaged_run)

    def assert_package_is_private():
        assert read_tree(packaged_run) == before
        assert [path for path, data in read_tree(".").items() if str(packaged_run.parent).encode() in data] == []

    return assert_package_is_private


@pytest.mark.parametrize("arguments", [(), ("pretrained",), ("dermprep:pretrained",), (["pretrained"],)])
def test_load_finds_the_packaged_model(packaged_run, arguments):
    assert load(*arguments).runs[0].directory == packaged_run


def test_empty_list_is_not_the_packaged_model():
    with pytest.raises(DermprepError, match="list of runs is empty"):
        load([])


class TestLocalDirectoryOfThatName:
    @pytest.fixture(autouse=True)
    def create_local_run(self, trained_run, isolate_working_directory):
        shutil.copytree(trained_run, "pretrained")

    @pytest.mark.parametrize("path", ["pretrained", "./pretrained", Path("pretrained")])
    def test_path_is_local(self, path):
        assert load(path).runs[0].name == "./pretrained"

    def test_default_is_packaged(self, packaged_run):
        assert load().runs[0].directory == packaged_run

    def test_path_object_as_init_is_local(self, new_store):
        run = train(new_store, "tuned", init=Path("pretrained"), **ONE_EPOCH).runs[0]
        assert run.configuration.init == str(Path("pretrained").absolute())


def test_directory_of_masks_with_that_name_is_ambiguous(lesion_store):
    write_file("pretrained/0.png", b"")
    with pytest.raises(DermprepError, match="ambiguous"):
        evaluate("pretrained", lesion_store)


def test_evaluate_neither_writes_nor_names_the_package(lesion_store, assert_package_is_private):
    assert evaluate("pretrained", lesion_store).summary["runs"] == ["pretrained"]
    assert_package_is_private()


def test_compare_with_the_original_run(lesion_store, trained_run, assert_package_is_private):
    assert compare("pretrained", trained_run, lesion_store, out="out")["difference"] == pytest.approx(0, abs=0.002)
    assert_package_is_private()


def test_calibrate_writes_a_new_run(new_store, assert_package_is_private):
    assert calibrate("pretrained", new_store, count=3)["run"] == str(Path("runs/pretrained-store"))
    assert_package_is_private()


def test_calibrate_reads_the_source_of_a_store_of_another_size(new_store, build_store):
    other_store = build_store(store="other.zarr", size=16, outputs="rgb").store
    expected = calibrate("pretrained", new_store, count=3)["before"]
    assert calibrate("pretrained", other_store, count=3)["before"] == pytest.approx(expected, abs=0.1)


def test_load_overrides_the_second_pass():
    assert [load(second_pass=value).post_processing.second_pass for value in (None, True)] == [False, True]


def test_evaluation_with_a_second_pass_is_saved_separately(trained_run, new_store):
    shutil.copytree(trained_run, "run")
    tables = {evaluate("run", new_store, second_pass=value).summary["table"] for value in (None, False, True)}
    assert len(tables) == 2


def test_fine_tuning_records_the_name(new_store, assert_package_is_private):
    train(new_store, "tuned", init="pretrained", **ONE_EPOCH)
    assert 'init = "dermprep:pretrained"' in Path("tuned/config.toml").read_text()
    assert_package_is_private()


def test_classifier_keeps_the_packaged_segmenter_and_its_encoder(packaged_run, build_store, client, monkeypatch):
    store = build_store(write_two_class_source("data", range(400, 412)), outputs="rgb").store
    encoder_options = write_tiny_encoder()
    weights = encoder_options["weights"]
    run = train(store, "run", channels="rgb", **encoder_options, **ONE_EPOCH).runs[0]
    run.results.post_processing = PostProcessing(threshold=1e-6)  # so that no mask is empty
    run.save_records()
    monkeypatch.setattr(layout, "PACKAGED_RUN_DIRECTORY", share("run", "earlier", weights=weights).absolute())
    options = {"features": "intuitive", "folds": 2, "repeats": 1, "client": client}
    classify(store, "model", segmenter="pretrained", weights=weights, **options)
    Path(weights).unlink()
    monkeypatch.setattr(layout, "PACKAGED_RUN_DIRECTORY", packaged_run)
    assert apply_classifier("model", "scores.csv", photographs="data/400.jpg")["images"] == 1


def test_resume_continues_from_the_same_packaged_weights(new_store):
    train_interrupted(new_store, "tuned", init="pretrained", width=4, epochs=2)
    assert len(train(new_store, "tuned", resume=True, device="cpu").runs[0].results.history) == 2


def test_resume_refuses_other_packaged_weights(new_store, monkeypatch):
    train_interrupted(new_store, "tuned", init="pretrained", width=4, epochs=2)
    monkeypatch.setattr(layout, "PACKAGED_RUN_DIRECTORY", share(train_tiny(new_store, width=4).folder, "later"))
    with pytest.raises(DermprepError, match="other weights than when it started"):
        train(new_store, "tuned", resume=True, device="cpu")
