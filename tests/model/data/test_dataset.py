import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision.transforms import v2

from dermprep.model import StoreDataset
from dermprep.model.runs.run import Run
from dermprep.pipeline import DermprepError, build, open_store
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import write_file, write_pair


def load_first_batch(dataset, batch_size, **options):
    return next(iter(DataLoader(dataset, batch_size, **options)))


def test_length_is_image_count_of_split(lesion_store):
    assert len(StoreDataset(lesion_store, split="test")) == 16


def test_image_has_float32_channels_in_paper_order(lesion_store):
    dataset = StoreDataset(lesion_store, split="test")
    store = open_store(lesion_store)
    names = ("rgb", "r_norm", "v_star", "intrinsic", "gray", "sa")
    rgb, *single_channels, sa = (store.read(name, dataset.ids[3]) for name in names)
    image, _ = dataset[3]
    assert image.dtype == torch.float32
    assert np.array_equal(image, np.concatenate([rgb / np.float32(255), np.stack(single_channels), sa]))


def test_mask_equals_stored_mask(lesion_store):
    dataset = StoreDataset(lesion_store, split="test")
    assert np.array_equal(dataset[3][1][0], open_store(lesion_store).read("mask", dataset.ids[3]))


def test_scaling_equals_training_scaling(lesion_store, trained_run):
    expected = Run.from_directory(trained_run).configuration.scaling
    assert StoreDataset(lesion_store, split="validation").scaling == expected


def test_transform_receives_selected_channels(lesion_store):
    dataset = StoreDataset(lesion_store, channels=["corrected_v", "rgb"], transform=lambda x, y: (x[:, :4], y[:, :4]))
    assert [tensor.shape for tensor in dataset[0]] == [(4, 4, 32), (1, 4, 32)]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_process_loads_same_images(lesion_store, start_method):
    dataset = StoreDataset(lesion_store)
    expected = torch.stack([image for image, _ in dataset])
    loader = DataLoader(dataset, 16, num_workers=1, multiprocessing_context=start_method)
    assert torch.equal(torch.cat([images for images, _ in loader]), expected)


@pytest.mark.parametrize("selection", [slice(None), slice(None, None, -1), slice(-1)], ids=["all", "reverse", "drop"])
def test_collate_function_may_drop_or_reorder_items(lesion_store, selection):
    dataset = StoreDataset(lesion_store)
    batch = load_first_batch(dataset, 4, collate_fn=lambda items: default_collate(items[selection]))
    expected = default_collate([dataset[index] for index in range(4)][selection])
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_batch_and_items_are_plain_tensors(lesion_store):
    items = StoreDataset(lesion_store).__getitems__([0, 1, 2])
    assert {type(tensor) for tensor in (*items[0], *default_collate(items))} == {torch.Tensor}


class NegatedDataset(StoreDataset):
    def __getitem__(self, index):
        image, mask = super().__getitem__(index)
        return -image, mask


@pytest.mark.parametrize("use_subset", [False, True])
def test_loader_calls_getitem_of_subclass(lesion_store, use_subset):
    dataset = NegatedDataset(lesion_store)
    images, _ = load_first_batch(Subset(dataset, range(4)) if use_subset else dataset, 4)
    assert torch.equal(images[3], -StoreDataset(lesion_store)[3][0])


def build_table_store(directory, client, rows, **options):
    """Build a store from the CSV `rows`, which refer to the files of `write_lesions`."""
    source = write_lesions(directory / "data", len(rows) - 1, height=48, width=64)
    table_path = write_file(source / "list.csv", "\n".join(rows))
    return build("folder", table_path, directory / "store.zarr", size=32, client=client, **options).store


@pytest.fixture(scope="module")
def unmasked_store(client, tmp_path_factory):
    """Five training images, of which three have a label, and a test image of another class."""
    labels = ["nevus", "Melanoma", "melanoma", "unknown", "", "keratosis"]
    rows = [f"images/lesion_{i:04}.jpg,{label},{'train' if i < 5 else 'test'}" for i, label in enumerate(labels)]
    return build_table_store(tmp_path_factory.mktemp("unmasked"), client, ["image,label,split", *rows], outputs="rgb")


def test_classes_cover_all_splits_and_ignore_case(unmasked_store):
    assert StoreDataset(unmasked_store, channels="rgb", targets=("label",)).classes == [
        "keratosis",
        "melanoma",
        "nevus",
    ]


@pytest.mark.parametrize(("split", "expected"), [("train", [2, 1, 1]), ("test", [0])])
def test_label_is_int64_class_index(unmasked_store, split, expected):
    _, labels = load_first_batch(StoreDataset(unmasked_store, split, "rgb", targets=("label",)), 8)
    assert labels.tolist() == expected
    assert labels.dtype == torch.int64


def test_scaling_needs_no_masks(unmasked_store):
    dataset = StoreDataset(unmasked_store, channels="rgb", targets=("label",))
    assert dataset.scaling(load_first_batch(dataset, 8)[0]).shape == (3, 3, 32, 32)


def test_dataset_without_targets_has_every_image(unmasked_store):
    assert len(StoreDataset(unmasked_store, "all", "rgb", targets=())) == 6


def test_targets_that_no_image_has_are_refused(unmasked_store):
    with pytest.raises(DermprepError, match="no image with a mask and a label"):
        StoreDataset(unmasked_store, channels="rgb", targets=("mask", "label"))


@pytest.fixture(scope="module")
def labeled_store(client, tmp_path_factory):
    """Three training images. The patient of the first one also has the test image."""
    rows = [
        f"images/lesion_{index:04}.jpg,masks/lesion_{index:04}.png,nevus,{split},{patient}"
        for index, (split, patient) in enumerate([("train", "p1"), ("train", "p2"), ("train", "p3"), ("test", "p1")])
    ]
    return build_table_store(tmp_path_factory.mktemp("labeled"), client, ["image,mask,label,split,patient_id", *rows])


def test_targets_have_requested_order(labeled_store):
    dataset = StoreDataset(labeled_store, targets=("label", "mask"), transform=lambda *item: [x.shape for x in item])
    assert dataset[0] == [(10, 32, 32), (), (1, 32, 32)]


@pytest.mark.parametrize(
    ("split", "keep_patients", "expected"),
    [("train", False, 2), ("train", True, 3), ("test", False, 1), ("all", False, 4)],
)
def test_patient_in_two_splits_is_served_only_in_later_split(labeled_store, split, keep_patients, expected):
    assert len(StoreDataset(labeled_store, split, keep_patients=keep_patients)) == expected


def flip_with_tensor_operations(image, mask):
    return image.flip(-1), mask.flip(-1)


HORIZONTAL_FLIP = v2.RandomHorizontalFlip(1.0)
GEOMETRIC_CASES = {
    "flip": (HORIZONTAL_FLIP, lambda tensor: tensor.flip(-1)),
    "crop": (v2.CenterCrop(16), lambda tensor: tensor[..., 8:24, 8:24]),
    "resize": (v2.Resize(16, v2.InterpolationMode.NEAREST), lambda tensor: tensor[..., ::2, ::2]),
    "compose": (v2.Compose([v2.ToImage(), HORIZONTAL_FLIP, v2.ToPureTensor()]), lambda tensor: tensor.flip(-1)),
    "inside a function": (lambda *item: HORIZONTAL_FLIP(*item), lambda tensor: tensor.flip(-1)),
    "after a function": (v2.Compose([flip_with_tensor_operations, HORIZONTAL_FLIP]), lambda tensor: tensor),
}


@pytest.mark.parametrize(("transform", "reference"), GEOMETRIC_CASES.values(), ids=GEOMETRIC_CASES)
def test_v2_transform_applies_same_geometry_to_image_and_mask(lesion_store, transform, reference):
    batch = load_first_batch(StoreDataset(lesion_store, transform=transform), 6)
    original = load_first_batch(StoreDataset(lesion_store), 6)
    torch.testing.assert_close(batch, [reference(tensor) for tensor in original])


def test_v2_transform_finds_mask_after_label(labeled_store):
    image, label, mask = StoreDataset(labeled_store, targets=("label", "mask"))[0]
    item = StoreDataset(labeled_store, targets=("label", "mask"), transform=HORIZONTAL_FLIP)[0]
    torch.testing.assert_close(item, (image.flip(-1), label, mask.flip(-1)))


@pytest.mark.parametrize("transform", [v2.RandomResizedCrop(24), v2.ColorJitter(0.5), v2.Normalize([0.5], [0.2])])
def test_v2_transform_keeps_mask_binary(lesion_store, transform):
    _, mask = StoreDataset(lesion_store, channels="rgb", transform=transform)[0]
    assert set(mask.unique().tolist()) <= {0.0, 1.0}


def test_transformed_item_holds_plain_tensors(lesion_store):
    assert [type(tensor) for tensor in StoreDataset(lesion_store, transform=HORIZONTAL_FLIP)[0]] == [torch.Tensor] * 2


def test_transform_that_imports_v2_when_called_flips_the_first_mask(lesion_store, monkeypatch):
    def import_and_flip(image, mask):
        sys.modules[v2.__name__] = v2
        return HORIZONTAL_FLIP(image, mask)

    monkeypatch.delitem(sys.modules, v2.__name__)
    _, mask = StoreDataset(lesion_store, transform=import_and_flip)[0]
    assert torch.equal(mask, StoreDataset(lesion_store)[0][1].flip(-1))


@pytest.fixture
def table_store(build_store):
    rows = [("a", "40", "Male"), ("b", "", "female"), ("c", "62.5", "male"), ("d", "7", "")]
    for seed, (image_id, *_) in enumerate(rows):
        write_pair(f"data/{image_id}.jpg", None, seed)
    write_file("data/metadata.csv", "\n".join(map(",".join, [("image", "age", "sex"), *rows])))
    return build_store(outputs="rgb").store


def test_numeric_column_is_float_target_without_missing_rows(table_store):
    dataset = StoreDataset(table_store, "all", "rgb", targets="age")
    assert dict(zip(dataset.ids, (item[1].item() for item in dataset), strict=True)) == {"a": 40, "c": 62.5, "d": 7}


def test_text_column_is_index_into_categories(table_store):
    dataset = StoreDataset(table_store, "all", "rgb", targets="sex")
    assert [dataset.categories["sex"][item[1]].lower() for item in dataset] == ["male", "female", "male"]


def test_ids_select_images_in_order(table_store):
    assert StoreDataset(table_store, channels="rgb", targets=(), ids=["c", "a"]).ids == ["c", "a"]


def test_id_without_target_is_rejected(table_store):
    with pytest.raises(DermprepError, match="These are not: b, x"):
        StoreDataset(table_store, channels="rgb", targets="age", ids=["a", "b", "x"])


def test_default_channels_of_rgb_store_offer_rgb_first(table_store):
    with pytest.raises(DermprepError, match=r"`channels='rgb'`.*--outputs r_norm"):
        StoreDataset(table_store, targets=())


def test_validation_folds_partition_training_split(lesion_store):
    folds = [StoreDataset(lesion_store, "validation", fold=number, folds=3).ids for number in (1, 2, 3)]
    assert sorted(image_id for ids in folds for image_id in ids) == sorted(StoreDataset(lesion_store).ids)


def test_training_fold_is_complement_of_validation_fold(lesion_store):
    train, validation = (StoreDataset(lesion_store, split, fold=2).ids for split in ("train", "validation"))
    assert sorted(train + validation) == sorted(StoreDataset(lesion_store).ids)


@pytest.mark.parametrize(("split", "fold"), [("train", 0), ("train", 6), ("test", 1)])
def test_invalid_fold_is_rejected(lesion_store, split, fold):
    with pytest.raises(DermprepError, match=f"`fold={fold}`"):
        StoreDataset(lesion_store, split, fold=fold)
