import pytest
import torch
from torch import distributed

from dermprep.model import StoreDataset, StoreLoader
from dermprep.model.training import batches
from dermprep.model.training.loader import PUBLIC_AUGMENTATIONS
from dermprep.pipeline import DermprepError, build
from tests.helpers import write_file, write_pair

FLIP_DIMS = ([], [-1], [-2], [-2, -1])


def create_loader(store, split=None, **options):
    return StoreLoader(store, split, **{"batch_size": 4, "device": "cpu", **options})


def read_epoch(loader):
    return [torch.cat(tensors) for tensors in zip(*loader, strict=True)]


def read_items(dataset):
    return [torch.stack(tensors) for tensors in zip(*dataset, strict=True)]


@pytest.fixture(scope="module")
def unmasked_store(client, tmp_path_factory):
    """Ten RGB training images without masks, in which an image's age is its index."""
    directory = tmp_path_factory.mktemp("unmasked")
    rows = ["image,label,age,sex,split"]
    for index in range(10):
        write_pair(directory / f"data/{index}.jpg", None, index)
        rows.append(f"{index}.jpg,{'nevus' if index % 3 else 'melanoma'},{index},{'fm'[index % 2]},train")
    table_path = write_file(directory / "data/list.csv", "\n".join(rows))
    return build("folder", table_path, directory / "store.zarr", size=32, outputs="rgb", client=client).store


def create_age_loader(store, **options):
    return create_loader(store, channels="rgb", targets="age", **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("channels", ["all", "rgb"])
def test_epoch_equals_normalized_dataset(small_store, channels, stream):
    loader = create_loader(small_store, channels=channels, stream=stream)
    images, masks = read_items(loader.dataset)
    torch.testing.assert_close(read_epoch(loader), [loader.dataset.scaling(images), masks], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", ["all", "rgb"])
def test_unnormalized_epoch_has_stored_values(small_store, channels):
    loader = create_loader(small_store, channels=channels, normalize=False)
    torch.testing.assert_close(read_epoch(loader), read_items(loader.dataset), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("drop_last", "expected"), [(False, [4, 2]), (True, [4])])
def test_length_is_batch_count(small_store, drop_last, expected):
    loader = create_loader(small_store, drop_last=drop_last)
    assert (len(loader), [len(inputs) for inputs, _ in loader]) == (len(expected), expected)


@pytest.mark.parametrize(("channels", "expected"), [("all", torch.float16), ("rgb", torch.uint8)])
def test_cache_has_compact_dtypes(small_store, channels, expected):
    cache = create_loader(small_store, channels=channels).source.cache
    assert (cache.inputs.dtype, cache.targets.dtype) == (expected, torch.uint8)


def test_store_is_streamed_if_it_does_not_fit(small_store, monkeypatch):
    monkeypatch.setattr(batches, "get_free_memory", lambda device: 100_000)
    assert create_loader(small_store).source.cache is None


def test_modifying_a_batch_leaves_later_epochs_unchanged(small_store):
    loader = create_loader(small_store)
    expected = read_epoch(loader)
    for batch in loader:
        for tensor in batch:
            tensor.zero_()
    torch.testing.assert_close(read_epoch(loader), expected)


def test_each_epoch_has_a_new_order(unmasked_store):
    loader = create_age_loader(unmasked_store, shuffle=True)
    first, second = (read_epoch(loader)[1].tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))


def test_set_epoch_repeats_an_epoch(small_store):
    loader, resumed_loader = (create_loader(small_store, shuffle=True, augment="strong") for _ in range(2))
    read_epoch(loader)
    resumed_loader.set_epoch(1)
    torch.testing.assert_close(read_epoch(resumed_loader), read_epoch(loader), rtol=0, atol=0)


def test_epoch_can_be_set_as_lightning_does(unmasked_store):
    """Lightning calls `iter` first. It also requires `batch_sampler` of a loader that has a `sampler`."""
    loader, expected_loader = (create_age_loader(unmasked_store, shuffle=True) for _ in range(2))
    expected_loader.set_epoch(3)
    iterator = iter(loader)
    loader.sampler.set_epoch(3)
    assert torch.equal(read_epoch(iterator)[1], read_epoch(expected_loader)[1])
    assert loader.batch_sampler is None


@pytest.mark.parametrize("augment", PUBLIC_AUGMENTATIONS)
def test_streamed_epoch_equals_cached_epoch(small_store, augment):
    cached, streamed = (create_loader(small_store, shuffle=True, augment=augment, stream=x) for x in (False, True))
    torch.testing.assert_close(read_epoch(streamed), read_epoch(cached), rtol=0, atol=0)


@pytest.mark.parametrize("channels", ["all", "rgb"])
def test_flips_apply_to_masks_and_gain_only_to_inputs(lesion_store, channels):
    plain, augmented = (read_epoch(create_loader(lesion_store, channels=channels, augment=x)) for x in (False, True))
    flips = set()
    for image, mask, actual_image, actual_mask in zip(*plain, *augmented, strict=True):
        gain = actual_image.norm() / image.norm()
        (dims,) = [dims for dims in FLIP_DIMS if torch.allclose(image.flip(dims) * gain, actual_image, atol=1e-3)]
        assert 0.899 < gain < 1.101
        assert torch.equal(mask.flip(dims), actual_mask)
        flips.add(tuple(dims))
    assert len(flips) == 4


@pytest.mark.parametrize("augment", [False, *PUBLIC_AUGMENTATIONS])
def test_resized_masks_stay_binary(small_store, augment):
    inputs, masks = next(iter(create_loader(small_store, augment=augment, input_size=48)))
    assert (inputs.shape, masks.shape, masks.unique().tolist()) == ((4, 10, 48, 48), (4, 1, 48, 48), [0, 1])


def test_valid_target_excludes_padding(source_directory, build_store):
    loader = create_loader(build_store(aspect="pad", outputs="rgb").store, channels="rgb", targets="valid")
    is_valid = read_epoch(loader)[1]
    assert torch.equal(is_valid, read_items(loader.dataset)[1])
    assert is_valid.mean() == 0.75


@pytest.mark.parametrize("stream", [False, True])
def test_labels_and_covariates_follow_shuffled_images(unmasked_store, stream):
    targets = ("age", "label", "sex")
    loader = create_loader(
        unmasked_store, channels="rgb", targets=targets, normalize=False, shuffle=True, stream=stream
    )
    epoch = read_epoch(loader)
    torch.testing.assert_close([tensor[epoch[1].argsort()] for tensor in epoch], read_items(loader.dataset))


def test_dataset_selects_the_images(unmasked_store):
    dataset = StoreDataset(unmasked_store, channels="rgb", targets="age", ids=["7", "2"])
    assert read_epoch(create_loader(dataset, augment="strong"))[1].tolist() == [7, 2]


@pytest.mark.parametrize(("shard", "expected"), [(True, [1, 4, 7]), (False, list(range(10)))])
def test_rank_is_read_when_an_epoch_starts(unmasked_store, monkeypatch, shard, expected):
    loader = create_age_loader(unmasked_store, shard=shard)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 3}.items():
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    assert read_epoch(loader)[1].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size=0` must be"),
        ({"input_size": 1.5}, "`input_size=1.5` must be"),
        ({"augment": "other_clinics"}, "`augment='other_clinics'` must be"),
        ({"device": "tpu"}, "`device='tpu'` is not available"),
    ],
)
def test_invalid_option_is_named(small_store, options, message):
    with pytest.raises(DermprepError, match=message):
        create_loader(small_store, **options)


def test_scaling_of_other_channels_is_refused(small_store):
    with pytest.raises(DermprepError, match="`normalize=` is for the channels rgb"):
        create_loader(small_store, normalize=StoreDataset(small_store, channels="rgb").scaling)


def test_dataset_with_transform_is_refused(small_store):
    with pytest.raises(DermprepError, match="would skip the `transform=`"):
        create_loader(StoreDataset(small_store, transform=lambda *item: item))
