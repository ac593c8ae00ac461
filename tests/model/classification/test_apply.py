import numpy as np
import pytest

from dermprep.model import apply_classifier, classify
from dermprep.pipeline import DermprepError, build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_csv, write_prediction, write_two_class_source

NEW_SEEDS = range(30, 36)


def write_dilated_masks(directory, store, seeds, model_id="dilating"):
    """Write the dilated ground truth of the images in ``data`` beside `store`, as predictions of `model_id`."""
    for seed in seeds:
        mask = generate_lesion(seed, 96, 128)[1]
        dilated_mask = mask | np.roll(mask, 5, axis=0) | np.roll(mask, 5, axis=1)
        write_prediction(directory, str(seed), dilated_mask, store.parent / f"data/{seed}.jpg", model_id)
    return directory


@pytest.fixture(scope="module")
def score_rows(classification, client, tmp_path_factory):
    """The scores of an unlabeled store whose first image, 23, is in the training set."""
    directory = tmp_path_factory.mktemp("unlabeled")
    source = write_two_class_source(directory / "data", range(23, 29), labels=("", ""))
    store = build("folder", source, directory / "store.zarr", size=32, client=client).store
    return read_csv(
        apply_classifier(classification["folder"], directory / "out.csv", store=store, client=client)["table"]
    )


@pytest.fixture(scope="module")
def unmasked_store(client, tmp_path_factory):
    """A store of the images `NEW_SEEDS` without masks or labels, with its source in ``data`` beside it."""
    directory = tmp_path_factory.mktemp("unmasked")
    table_path = write_two_class_source(directory / "data", NEW_SEEDS)
    for path in [*table_path.parent.glob("*.png"), table_path]:
        path.unlink()
    build("folder", directory / "data", directory / "store.zarr", size=32, client=client)
    return directory / "store.zarr"


@pytest.fixture(scope="module")
def predicted_mask_classification(labeled_store, client, tmp_path_factory):
    """The result of fitting a classifier on masks of the model ``dilating``."""
    directory = tmp_path_factory.mktemp("dilated")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory / "state"))
        masks = write_dilated_masks(directory / "masks", labeled_store, range(24))
        return classify(labeled_store, directory / "classifier", masks=masks, repeats=1, folds=2, client=client)


def test_unlabeled_store_is_classified(score_rows):
    assert [row["model_label"] for row in score_rows] == ["melanoma", "not melanoma"] * 3


def test_training_image_is_flagged(score_rows):
    assert [row["seen_in_training"] for row in score_rows] == ["yes"] + ["no"] * 5


def test_table_describes_training_set(score_rows):
    assert "24 images" in score_rows[0]["trained_on"]


def test_classifier_records_predicted_mask_origin(predicted_mask_classification):
    assert predicted_mask_classification["masks"] == "predicted"


def test_masks_of_same_model_are_accepted(predicted_mask_classification, unmasked_store, client, run_cli):
    write_dilated_masks("masks", unmasked_store, NEW_SEEDS)
    options = ["--store", unmasked_store, "--masks", "masks", "--scheduler", client.scheduler.address]
    run_cli("classify", "--model", predicted_mask_classification["folder"], "--out", "out.csv", *options)
    assert [row["model_label"] for row in read_csv("out.csv")] == ["not melanoma", "melanoma"] * 3


def test_masks_of_other_model_are_rejected(predicted_mask_classification, unmasked_store, client):
    masks = write_dilated_masks("masks", unmasked_store, NEW_SEEDS, "other")
    with pytest.raises(DermprepError, match="segmenter other"):
        apply_classifier(
            predicted_mask_classification["folder"], "out.csv", store=unmasked_store, masks=masks, client=client
        )


def test_predicted_masks_are_rejected_after_fitting_on_drawn_masks(classification, unmasked_store, client):
    masks = write_dilated_masks("masks", unmasked_store, NEW_SEEDS)
    with pytest.raises(DermprepError, match="fitted on drawn masks"):
        apply_classifier(classification["folder"], "out.csv", store=unmasked_store, masks=masks, client=client)


def test_drawn_masks_are_rejected_after_fitting_on_predicted_masks(
    predicted_mask_classification, labeled_store, client
):
    with pytest.raises(DermprepError, match="fitted on masks predicted"):
        apply_classifier(predicted_mask_classification["folder"], "out.csv", store=labeled_store, client=client)


@pytest.mark.parametrize("inputs", [{}, {"photographs": "images", "store": "store.zarr"}], ids=["neither", "both"])
def test_exactly_one_input_is_required(classification, inputs):
    with pytest.raises(DermprepError, match="either a path of images or `store=`"):
        apply_classifier(classification["folder"], "out.csv", **inputs)
