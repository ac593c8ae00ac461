"""Masks with several classes and with ignore pixels, from the source to scores, predictions and exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

from dermprep import model, pipeline
from dermprep.pipeline import DermprepError, open_store
from tests.helpers import strip_metadata, write_file

NAMES = ["fibrin", "callus"]
COLORS = np.array([(200, 150, 130), (220, 210, 60), (110, 30, 40)])
IMAGE_COUNT = 30


def generate_labels(seed):
    """Return a disk of class 1, a disk of class 2 that every third image lacks, and an ignored corner."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:48, :48]
    labels = np.zeros((48, 48), np.uint8)
    for label in (1, 2) if seed % 3 else (1,):
        labels[np.hypot(y - rng.uniform(12, 36), x - rng.uniform(12, 36)) < rng.uniform(9, 12) - 2 * label] = label
    labels[:9, :9] = 255
    return labels


def generate_image(seed):
    noise = np.random.default_rng(seed).normal(0, 8, (48, 48, 3))
    return (COLORS[generate_labels(seed) % 255] + noise).clip(0, 255).astype(np.uint8)


def write_source(directory, overlap):
    for seed in range(IMAGE_COUNT):
        labels = generate_labels(seed)
        write_file(f"{directory}/images/{seed}.png", generate_image(seed))
        if overlap:
            write_file(f"{directory}/masks/{seed}_attribute_fibrin.png", np.isin(labels, (1, 2)))
            write_file(f"{directory}/masks/{seed}_attribute_callus.png", labels == 2)
        else:
            write_file(f"{directory}/masks/{seed}.png", labels)
    if not overlap:
        write_file(f"{directory}/class_names.txt", "\n".join(["_background_", *NAMES]))
    return directory


def create_run(root, overlap, client):
    pipeline.build(
        "folder", write_source(root / "data", overlap), root / "a.zarr", size=48, classes=NAMES, client=client
    )
    options = {"recipe": "scratch", "width": 8, "epochs": 14, "batch_size": 4, "learning_rate": 0.02, "device": "cpu"}
    model.train(root / "a.zarr", root / "run", channels="rgb", input_size=32, **options)
    return root


@pytest.fixture(scope="module")
def exclusive_root(client, tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("exclusive"), False, client)


@pytest.fixture(scope="module")
def overlapping_root(client, tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("overlapping"), True, client)


@pytest.fixture(params=["exclusive_root", "overlapping_root"])
def root(request):
    return request.getfixturevalue(request.param)


def evaluate_run(root):
    return model.evaluate(root / "run", root / "a.zarr", out="scores.csv")


def test_store_has_classes_and_ignore_pixels(exclusive_root):
    store = open_store(exclusive_root / "a.zarr")
    labels = generate_labels(1)
    expected = np.where(labels == 255, 255, [labels == 1, labels == 2])
    assert np.array_equal(store.read("class_masks", "1"), expected)


def test_dataset_serves_a_channel_for_each_class(exclusive_root):
    _, masks, valid = model.StoreDataset(exclusive_root / "a.zarr", targets=("mask", "valid"), ids=["1"])[0]
    labels = generate_labels(1)
    assert np.array_equal(masks, [labels == 1, labels == 2])
    assert np.array_equal(valid, [labels != 255] * 2)


def test_run_learns_each_class(root):
    assert min(scores["jaccard"] for scores in evaluate_run(root).summary["by_class"].values()) > 0.6


def test_overlapping_classes_are_predicted_on_the_same_pixel(overlapping_root):
    masks = model.load(overlapping_root / "run").predict(generate_image(1)).class_masks
    assert (masks["fibrin"] & masks["callus"]).sum() > masks["callus"].sum() / 2


@pytest.mark.parametrize("label", [1, 2])
def test_class_scores_equal_scikit_learn(exclusive_root, label):
    pairs = []
    for seed in range(IMAGE_COUNT):
        truth = generate_labels(seed)
        predicted = np.roll(generate_labels(seed + (seed % 4 == 0)), 3, axis=1).clip(max=2)
        write_file(f"masks/{seed}.png", predicted)
        pairs.append((truth[truth != 255] == label, predicted[truth != 255] == label))
    scores = model.evaluate("masks", exclusive_root / "a.zarr", "all").summary["by_class"][NAMES[label - 1]]
    for key, metric in {"jaccard": jaccard_score, "dice": f1_score}.items():
        assert scores[key] == pytest.approx(np.mean([metric(*pair) for pair in pairs if pair[0].any()]))
        assert scores[f"pooled_{key}"] == pytest.approx(metric(*np.concatenate(pairs, axis=1)))
    assert scores["false_positive_images"] == sum(predicted.any() and not truth.any() for truth, predicted in pairs)


def test_predicted_files_score_as_the_run(root):
    model.predict(root / "run", root / "data/images", "masks")
    actual = model.evaluate("masks", root / "a.zarr").summary["by_class"]
    assert json.dumps(actual) == json.dumps(evaluate_run(root).summary["by_class"])


def test_label_maps_with_other_class_order_are_rejected(exclusive_root):
    write_file("masks/1.png", generate_labels(1) % 255)
    write_file("masks/class_names.txt", "_background_\ncallus\nfibrin\n")
    with pytest.raises(DermprepError, match="lists the classes callus,fibrin"):
        model.evaluate("masks", exclusive_root / "a.zarr", "all")


def test_onnx_file_predicts_the_same_classes(root):
    paths = root / "run", model.export(root / "run", "run.onnx")
    expected, actual = (model.load(path).predict(generate_image(1)).class_masks for path in paths)
    assert {name: (actual[name] != expected[name]).sum() <= 1 for name in actual} == dict.fromkeys(NAMES, True)


def test_comparison_has_a_difference_for_each_class(exclusive_root):
    comparison = model.compare(exclusive_root / "run", exclusive_root / "run", exclusive_root / "a.zarr")
    assert {name: value["difference"] for name, value in comparison["by_class"].items()} == dict.fromkeys(NAMES, 0)


@pytest.mark.parametrize("file_format", ["png", "labelme", "coco"])
@pytest.mark.parametrize("classes", ["all", "fibrin"])
def test_predictions_are_not_ground_truth(exclusive_root, build_store, file_format, classes):
    shutil.copytree(exclusive_root / "data/images", "data")
    model.predict(exclusive_root / "run", "data", "data", format=file_format)
    assert len(build_store(classes=classes, outputs="rgb").plan.predicted_masks) == IMAGE_COUNT


def test_one_class_of_polygons_without_tags_is_not_ground_truth(exclusive_root, build_store):
    shutil.copytree(exclusive_root / "data/images", "data")
    model.predict(exclusive_root / "run", "data", "data", format="coco")
    write_file("data/annotations.json", Path("data/annotations.json").read_text().replace("dermprep-prediction", "x"))
    assert len(build_store(classes="fibrin", outputs="rgb").plan.predicted_masks) == IMAGE_COUNT


def test_relabeled_prediction_is_ground_truth(exclusive_root, build_store):
    shutil.copytree(exclusive_root / "data/images", "data")
    model.predict(exclusive_root / "run", "data", "data")
    labels = np.array(Image.open("data/1_segmentation.png"))
    write_file("data/1_segmentation.png", np.where(labels == 2, 1, labels).astype(np.uint8))
    assert "1" not in build_store(classes="all", outputs="rgb").plan.without_mask


def test_relabeled_polygon_is_ground_truth(exclusive_root, build_store):
    shutil.copytree(exclusive_root / "data/images", "data")
    model.predict(exclusive_root / "run", "data", "data", format="labelme")
    write_file("data/1.json", Path("data/1.json").read_text().replace("callus", "fibrin"))
    assert "1" not in build_store(classes="all", outputs="rgb").plan.without_mask


def test_prediction_without_tags_is_not_ground_truth(exclusive_root, build_store):
    shutil.copytree(exclusive_root / "data/images", "data")
    model.predict(exclusive_root / "run", "data", "data")
    strip_metadata("data/1_segmentation.png", mode="P")
    assert "1" in build_store(classes="all", outputs="rgb").plan.without_mask


@pytest.mark.parametrize(
    ("root", "file_format"),
    [*(("exclusive_root", name) for name in ("folder", "coco", "nnunet")), ("overlapping_root", "folder")],
    indirect=["root"],
)
def test_export_round_trip_keeps_classes(root, build_store, file_format):
    pipeline.export(root / "a.zarr", "data", file_format)
    build_store(size=48, classes=NAMES, outputs="rgb")
    original, exported = open_store(root / "a.zarr"), open_store("store.zarr")
    assert len(exported) == IMAGE_COUNT
    for row in exported.rows:
        assert np.array_equal(exported.read("class_masks", row.id), original.read("class_masks", Path(row.id).name))


def test_nnunet_export_rejects_overlapping_classes(overlapping_root):
    with pytest.raises(DermprepError, match="overlap"):
        pipeline.export(overlapping_root / "a.zarr", "out", "nnunet")


def test_store_with_other_classes_is_rejected(exclusive_root, build_store):
    store = build_store(exclusive_root / "data", size=48, classes=NAMES[::-1], outputs="rgb").store
    with pytest.raises(DermprepError, match="same `classes=`"):
        model.evaluate(exclusive_root / "run", store, "all")


def test_binary_scores_leave_out_ignore_pixels(exclusive_root, build_store):
    store = build_store(exclusive_root / "data", lesion="all", outputs="rgb").store
    for seed in range(IMAGE_COUNT):
        write_file(f"masks/{seed}.png", generate_labels(seed) > 0)
    summary = model.evaluate("masks", store, "all").summary
    assert [summary[key] for key in ("jaccard", "specificity", "hd95")] == [1, 1, 0]


def test_clearing_classes_removes_their_arrays(build_store):
    write_file("data/images/0.png", generate_image(1))
    write_file("data/masks/0.png", generate_labels(1) % 255)
    build_store(classes="all", outputs="rgb")
    assert not build_store(classes="auto", lesion="1").failed
    assert not list(Path("store.zarr").glob("*class_masks"))
