import sys
from importlib import invalidate_caches

import numpy as np
import pytest

from dermprep.pipeline import Channel, DermprepError, open_store, store_status
from dermprep.pipeline.figures import write_preview
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import write_file, write_pair

IMAGE_COUNT = 2


@pytest.fixture(autouse=True)
def write_source(tmp_path):
    write_lesions(tmp_path / "data", IMAGE_COUNT, height=48, width=64)


@pytest.fixture
def write_channel_module(monkeypatch, tmp_path):
    """Return a function that defines the channel `redness` as an expression, and returns its `channels=` argument."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_channel_module(expression):
        write_file("custom_channels.py", f"def redness(rgb):\n    return {expression}\n")
        sys.modules.pop("custom_channels", None)
        invalidate_caches()
        return ["custom_channels:redness"]

    return write_channel_module


@pytest.fixture
def add_image_without_channel(build_store, write_channel_module):
    """Build `redness`, then add an image in a build that does not name it. Return that build's report."""
    build_store(outputs="rgb", channels=write_channel_module("rgb[..., 0]"))
    write_channel_module("1 / 0")
    write_pair("data/images/added.jpg", "data/masks/added.png", 50)
    return build_store()


def double_gray(rgb, gray):
    return gray * 2


def fail_on_black(rgb):
    return rgb[..., 0] * (1 if rgb.any() else np.nan)


def test_channel_is_added_to_existing_store(build_store, write_channel_module):
    build_store()
    assert build_store(channels=write_channel_module("rgb[..., 0] / 2")).built == IMAGE_COUNT
    store = open_store("store.zarr")
    assert np.array_equal(store.read("redness", 1), store.read("rgb", 1)[0] / 2)


def test_unchanged_channel_is_not_recomputed(build_store, write_channel_module):
    channels = write_channel_module("rgb[..., 0] / 2")
    assert [build_store(channels=channels).built for _ in range(2)] == [IMAGE_COUNT, 0]


def test_changed_source_recomputes_channel_with_new_shape(build_store, write_channel_module):
    build_store(channels=write_channel_module("rgb[..., 0] / 2"))
    assert build_store(channels=write_channel_module("rgb[..., :2]")).built == IMAGE_COUNT
    store = open_store("store.zarr")
    assert np.array_equal(store.read("redness", 1), store.read("rgb", 1)[:2])


def test_changed_version_recomputes_channel(build_store):
    counts = [build_store(channels=[Channel("double", double_gray, version, ("gray",))]).built for version in (1, 1, 2)]
    assert counts == [IMAGE_COUNT, 0, IMAGE_COUNT]


def test_channel_receives_its_dependencies(build_store):
    build_store(channels=[Channel("double", double_gray, needs=("gray",))])
    store = open_store("store.zarr")
    np.testing.assert_allclose(store.read("double", 0), 2 * store.read("gray", 0), atol=2e-3)


def test_build_without_channel_keeps_its_values(add_image_without_channel):
    assert add_image_without_channel.built == 1
    assert store_status("store.zarr")["outputs"]["redness"]["ready"] == IMAGE_COUNT


def test_store_does_not_import_channel_module(add_image_without_channel):
    store_status("store.zarr")
    write_preview("store.zarr", "preview.png", ["added", "lesion_0001"])
    assert "custom_channels" not in sys.modules


def test_selecting_incomplete_channel_raises(add_image_without_channel):
    with pytest.raises(DermprepError, match="with its custom channels"):
        open_store("store.zarr").select(needs=["redness"])


def test_channel_failure_leaves_row_ready(build_store):
    write_file("data/images/black.png", np.zeros((8, 8, 3), np.uint8))
    report = build_store(channels=[fail_on_black])
    assert report.failed == {"black": "channel fail_on_black returned values that are not finite"}
    store = open_store("store.zarr")
    assert (len(store.select()), len(store.select(needs=["fail_on_black"]))) == (IMAGE_COUNT + 1, IMAGE_COUNT)


@pytest.mark.parametrize(
    ("channel", "message"),
    [
        ("missing:function", "Cannot load `channels=` missing:function"),
        ("no_colon", "module:function"),
        (Channel("mask", fail_on_black), "cannot be called 'mask'"),
        (Channel("cropped", lambda rgb: rgb[:2]), "array of the image's size"),
    ],
)
def test_invalid_channel_is_rejected(build_store, channel, message):
    with pytest.raises(DermprepError, match=message):
        build_store(channels=[channel])
