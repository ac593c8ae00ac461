import sys
from importlib import invalidate_caches
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.pipeline import DermprepError, compute_channels, open_store, store_status
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_native_mask, read_tree, write_file, write_pair


@pytest.fixture
def small_source():
    for seed in range(3):
        write_pair(f"data/images/{seed}.png", f"data/masks/{seed}.png", seed)


@pytest.fixture
def write_step():
    def write_step(expression, suffix=""):
        write_file("custom_steps.py", f"shapes = []\ndef apply_step(rgb):\n    return {expression}\n{suffix}")
        sys.modules.pop("custom_steps", None)
        invalidate_caches()
        return "custom_steps:apply_step"

    return write_step


def invert_image(rgb):
    return 255 - rgb


def halve_image(rgb):
    return rgb // 2


def crop_right_half(rgb):
    return np.s_[:, rgb.shape[1] // 2 :]


def read_source_image(seed):
    return np.asarray(Image.open(f"data/images/{seed}.png"))


def test_steps_run_in_order(build_store, small_source):
    build_store(preprocess=[invert_image, halve_image], resample="nearest", size=16, outputs="rgb")
    assert np.array_equal(open_store("store.zarr").read_image(0), (255 - read_source_image(0)[1::3, 2::4]) // 2)


@pytest.mark.parametrize(("suffix", "expected"), [("", (600, 800, 3)), ("apply_step.resolution = 90", (90, 120, 3))])
def test_step_receives_declared_resolution(build_store, write_step, suffix, expected):
    write_file("data/0.jpg", generate_lesion(0, 600, 800)[0])
    build_store(preprocess=write_step("shapes.append(rgb.shape) or rgb", suffix), outputs="rgb")
    assert sys.modules["custom_steps"].shapes == [expected]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("rgb[1:]", "returned uint8 of shape (47, 64, 3)"),
        ("rgb / 255", "returned float64"),
        ("None", "returned NoneType"),
        ("slice(5, 5), slice(None)", "select no contiguous pixels"),
    ],
)
def test_invalid_step_result_fails_only_its_image(build_store, small_source, write_step, expression, message):
    write_file("data/images/large.png", generate_lesion(9, 60, 80)[0])
    report = build_store(preprocess=write_step(f"rgb if len(rgb) == 60 else ({expression})"), outputs="rgb")
    assert (report.built, sorted(report.failed)) == (1, ["0", "1", "2"])
    assert message in report.failed["0"]


def test_unchanged_steps_recompute_nothing(build_store, small_source):
    build_store(preprocess=["color-constancy", invert_image], outputs="rgb")
    assert build_store(preprocess=["color-constancy", invert_image]).built == 0


def test_edited_step_recomputes_images_and_masks(build_store, small_source, write_step):
    build_store(preprocess=write_step("rgb"), outputs="gray")
    report = build_store(preprocess=write_step("slice(24), slice(None)"), dry_run=True)
    assert list(report.plan.work) == ["rgb", "gray", "mask"]


def test_other_steps_are_refused(build_store, small_source):
    build_store(preprocess="color-constancy", outputs="rgb")
    with pytest.raises(DermprepError, match="`preprocess=` is color-constancy there and crop-border here"):
        build_store(preprocess="crop-border")


def test_unknown_step_is_refused_before_store_is_created(build_store, small_source):
    with pytest.raises(DermprepError, match=r"no step 'shave'.*remove-hair"):
        build_store(preprocess="shave")
    assert not Path("store.zarr").exists()


def test_status_does_not_import_custom_step(build_store, small_source, write_step):
    build_store(preprocess=write_step("rgb"), outputs="rgb")
    write_step("rgb", "raise SystemExit")
    assert store_status("store.zarr")["ready"] == 3
    assert "custom_steps" not in sys.modules


def test_new_image_without_custom_step_changes_nothing(build_store, small_source, write_step):
    build_store(preprocess=write_step("rgb"), outputs="rgb")
    write_pair("data/images/new.png", None, 7)
    files = read_tree("store.zarr")
    with pytest.raises(DermprepError, match="pass `preprocess='custom_steps:apply_step'`"):
        build_store()
    assert read_tree("store.zarr") == files


def test_changed_mask_uses_recorded_crop_without_the_step(build_store, small_source):
    build_store(preprocess=crop_right_half, outputs="rgb", size=16, resample="nearest")
    mask = generate_lesion(8, 48, 64)[1]
    write_file("data/masks/0.png", mask)
    build_store(size=16)
    assert np.array_equal(open_store("store.zarr").read("mask", "0"), mask[1::3, 33::2] > 0)


def test_native_mask_is_not_cropped(build_store, small_source):
    build_store(preprocess=crop_right_half, outputs="rgb")
    assert np.array_equal(read_native_mask("store.zarr", "0"), generate_lesion(0, 48, 64)[1] > 0)


def test_crops_compose_in_original_frame(build_store, small_source):
    build_store(preprocess=crop_right_half, aspect="crop", outputs="rgb")
    store = open_store("store.zarr")
    assert store.rows[0].crop == (8, 32, 40, 64)
    assert np.array_equal(store.read_image(0), read_source_image(0)[8:40, 32:])


@pytest.mark.parametrize("is_incremental", [False, True])
def test_padding_does_not_affect_channels(build_store, small_source, is_incremental):
    if is_incremental:
        build_store(aspect="pad", size=64, outputs="rgb")
    build_store(aspect="pad", size=64, outputs="all")
    store = open_store("store.zarr")
    expected = compute_channels(read_source_image(0))
    for name in ("intrinsic", "gray", "sa", "corrected_v"):
        padding = [(0, 0)] * (expected[name].ndim - 2) + [(8, 8), (0, 0)]
        assert np.array_equal(store.read(name, 0), np.pad(expected[name], padding).astype(np.float16))


def test_padding_is_ignored_in_class_masks(build_store, small_source):
    build_store(aspect="pad", size=64, outputs="rgb")
    expected = np.pad((generate_lesion(0, 48, 64)[1] > 0).astype(np.uint8), ((8, 8), (0, 0)), constant_values=255)
    assert np.array_equal(open_store("store.zarr").read_class_masks([0])[0, 0], expected)


def test_perceptual_hash_is_independent_of_preprocessing(build_store, small_source):
    plain = build_store(outputs="rgb")
    transformed = build_store(store="other.zarr", preprocess=invert_image, aspect="pad", outputs="rgb")
    assert [row.perceptual_hash for row in transformed.plan.rows] == [row.perceptual_hash for row in plain.plan.rows]


@pytest.mark.parametrize(("options", "expected"), [({}, 2), ({"aspect": "pad"}, 3), ({"preprocess": "remove-hair"}, 3)])
def test_format_version_is_oldest_that_holds_the_store(build_store, small_source, options, expected):
    build_store(outputs="rgb", **options)
    assert store_status("store.zarr")["format_version"] == expected


def test_xarray_selects_by_id(build_store, small_source):
    import xarray

    build_store(outputs="rgb")
    assert np.array_equal(xarray.open_zarr("store.zarr").sel(id="1").rgb, open_store("store.zarr").read("rgb", "1"))
