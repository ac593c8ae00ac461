"""Builds with `review`, of a source whose images a, b and c have predicted masks."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate
from dermprep.model.inference.writers import MASK_FORMATS
from dermprep.pipeline import DermprepError, open_store, store_status
from dermprep.pipeline.csv_io import write_csv
from dermprep.pipeline.datasets.tables.review import format_digests
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.image_batch import list_images
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import LESION_CLASSES, MaskClasses
from dermprep.pipeline.provenance.outputs import OutputDirectory
from tests.helpers import read_native_mask, strip_metadata, write_pair

SEEDS = {"a": 0, "b": 1, "c": 2}
EXCLUSIVE_CLASSES = MaskClasses(("left", "right"))
OVERLAPPING_CLASSES = MaskClasses(("left", "right"), overlap=True)


@pytest.fixture(autouse=True)
def write_images(isolate_working_directory):
    for name, seed in SEEDS.items():
        write_pair(f"data/{name}.jpg", None, seed)


def write_predictions(format_name="png", classes=LESION_CLASSES, transform=np.asarray):
    """Write the masks as `predict` does, and return the digest columns of each image."""
    directory = OutputDirectory("data", "predict", "model")
    mask_format = MASK_FORMATS[format_name](directory, classes)
    digests = {}
    for entry in list_images("data")[0]:
        mask = generate_lesion(SEEDS[entry.id], 48, 64)[1] > 0
        is_left = np.arange(64) < np.nonzero(mask)[1].mean()
        layers = transform(np.array([mask] if len(classes.names) == 1 else [mask & is_left, mask & ~is_left]))
        record = directory.create_record(image_id=entry.id, input_digest=compute_digest(entry.image.read_bytes()))
        written = mask_format.write_mask(
            entry, Segmentation.from_masks([*map(RunLengthMask.from_array, layers)]), record
        )
        digests[entry.id] = format_digests([record.input_digest]), format_digests(written.digests)
    mask_format.write_shared_files()
    return digests


def write_review(digests, path="review.csv", **decisions):
    rows = [[image_id, decision, *digests[image_id]] for image_id, decision in decisions.items()]
    write_csv(path, ["id", "decision", "image_digest", "mask_digest"], rows)
    return path


def list_masked_ids():
    store = open_store("store.zarr")
    return [store.ids[row] for row in store.select(masked=True)]


@pytest.mark.parametrize(
    ("format_name", "classes", "options"),
    [
        ("png", LESION_CLASSES, {}),
        ("labelme", LESION_CLASSES, {}),
        ("coco", LESION_CLASSES, {}),
        ("png", EXCLUSIVE_CLASSES, {"classes": "all"}),
        ("png", OVERLAPPING_CLASSES, {"classes": "all"}),
        ("labelme", EXCLUSIVE_CLASSES, {"classes": "all"}),
        ("coco", EXCLUSIVE_CLASSES, {"lesion": "right"}),
    ],
)
def test_only_accepted_mask_is_ground_truth(build_store, format_name, classes, options):
    review = write_review(write_predictions(format_name, classes), a="accepted", b="rejected", c="undecided")
    assert build_store(review=review, **options).plan.accepted_masks == list_masked_ids() == ["a"]


@pytest.mark.parametrize("transform", [np.asarray, np.zeros_like], ids=["lesion", "empty"])
def test_existing_store_gets_pixels_of_accepted_mask(build_store, transform):
    review = write_review(write_predictions(transform=transform), b="accepted")
    strip_metadata("data/b_segmentation.png")
    build_store()
    assert build_store(review=review).built == 1
    assert np.array_equal(read_native_mask("store.zarr", "b"), np.asarray(Image.open("data/b_segmentation.png")) > 0)


def test_acceptance_outlives_file_and_recomputation(build_store):
    build_store(review=write_review(write_predictions(), a="accepted"))
    Path("review.csv").unlink()
    assert build_store().built == 0
    build_store(mask_orientation="upright")
    status = store_status("store.zarr")
    assert (status["ready"], status["accepted_masks"], list_masked_ids()) == (3, 1, ["a"])


def test_store_with_accepted_mask_has_format_that_earlier_releases_refuse(build_store):
    build_store(review=write_review(write_predictions(), a="accepted"))
    assert store_status("store.zarr")["format_version"] == 4


def test_later_review_changes_only_masks_that_it_lists(build_store):
    digests = write_predictions()
    build_store(review=write_review(digests, a="accepted", b="accepted"))
    notes = build_store(review=write_review(digests, b="rejected", c="accepted")).plan.notes
    assert list_masked_ids() == ["a", "c"]
    assert "Review: 1 accepted, 1 rejected, 0 undecided. 1 masks are no longer accepted: b" in notes


def test_none_withdraws_every_acceptance(build_store):
    build_store(review=write_review(write_predictions(), a="accepted"))
    build_store(review="none")
    assert list_masked_ids() == []


@pytest.mark.parametrize("classes", [LESION_CLASSES, EXCLUSIVE_CLASSES, OVERLAPPING_CLASSES])
def test_acceptance_does_not_hold_for_another_mask(build_store, classes):
    options = {} if classes is LESION_CLASSES else {"classes": "all"}
    review = write_review(write_predictions(classes=classes), a="accepted")
    build_store(review=review, **options)
    write_predictions(classes=classes, transform=np.fliplr if classes is LESION_CLASSES else np.flipud)  # swaps classes
    assert build_store(review=review).plan.unmatched_acceptances == ["a"]
    assert list_masked_ids() == []


def test_acceptance_does_not_hold_for_another_image(build_store):
    build_store(review=write_review(write_predictions(), a="accepted"))
    write_pair("data/a.jpg", None, 9)
    build_store()
    assert list_masked_ids() == []


def test_review_in_source_is_not_metadata(build_store):
    review = write_review(write_predictions(), "data/review.csv", a="accepted")
    assert build_store(review=review).plan.source_spec.tables == []


def test_source_without_accepted_masks_is_refused(build_store):
    review = write_review(write_predictions(), a="accepted")
    Path("data/a_segmentation.png").unlink()
    with pytest.raises(DermprepError, match=r"has no mask for the images that `review=` accepts \(a\)"):
        build_store(review=review)


def test_evaluate_names_accepted_masks(build_store):
    store = build_store(review=write_review(write_predictions(), a="accepted")).store
    write_pair("unused.jpg", "other/a.png", SEEDS["b"])
    notes = evaluate("other", store, "all", out="scores.csv").summary["notes"]
    assert any("accepted predictions" in note and note.endswith("(1): a.") for note in notes)


def test_commands_count_accepted_masks(build_store, run_cli):
    build_store(review=write_review(write_predictions(), a="accepted"))
    for command in ("build --dataset folder --review review.csv", "status"):
        assert "1 masks are accepted predictions" in run_cli("prep", *command.split(), "--store", "store.zarr").output
