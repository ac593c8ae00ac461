"""Training with `init=`, on a store that shares images with that of the first run."""

import pytest

from dermprep.model import evaluate, train
from dermprep.model.runs.run import Run
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import write_lesions
from tests.model.training.helpers import ONE_EPOCH, enter_temporary_directory


@pytest.fixture(scope="module", params=[32, 48], ids=["same size", "other size"])
def store_size(request):
    return request.param


@pytest.fixture(scope="module")
def fine_tuned_evaluation(store_size, trained_run, client, tmp_path_factory):
    """Of a fine-tuned run, on all of its store. The first 10 of its 30 images are also in `lesion_store`."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        source = write_lesions(directory / "data", 30, first_seed=70, height=60, width=80)
        build("folder", source, "store.zarr", size=store_size, client=client)
        train("store.zarr", "run", init=trained_run, **ONE_EPOCH)
        return evaluate("run", "store.zarr", "all")


def test_input_size_of_init_run_is_kept(fine_tuned_evaluation, store_size):
    configuration = fine_tuned_evaluation.runs[0].configuration
    assert (configuration.parameters.size, configuration.recipe.input_size) == (store_size, 32)


def test_weights_start_from_init_run(fine_tuned_evaluation):
    assert fine_tuned_evaluation.summary["jaccard"] > 0.6


def test_training_images_of_init_run_are_excluded_from_scores(fine_tuned_evaluation, trained_run):
    training_ids = {image.id for image in Run.from_directory(trained_run).read_images().train}
    assert fine_tuned_evaluation.summary["left_out"] == sum(image_id >= "lesion_0070" for image_id in training_ids) > 0
    assert training_ids.isdisjoint(row["id"] for row in fine_tuned_evaluation.table)
