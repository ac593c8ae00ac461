"""Mask inference in a build, which also validates each mask against the others in its source."""

import numpy as np
import pytest

from dermprep.cli.console import format_as_options
from dermprep.pipeline import open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import (
    encode_image,
    encode_palette_image,
    encode_with_orientation,
    read_native_mask,
    undo_orientation,
    write_file,
    write_pair,
)
from tests.pipeline.masks.helpers import (
    MASK,
    MMSEGMENTATION,
    RGB,
    STRIPE,
    WHITE_MASK,
    X,
    Y,
    colorize_mask,
    render_lesion,
    write_pairs,
)

DARK_MASKS = {
    "black": encode_image(255 - WHITE_MASK),
    "bit": encode_image(~MASK),
    "ones": encode_image((~MASK).astype(np.uint8)),
    "red": encode_image(colorize_mask((255, 0, 0), (255, 255, 255))),
    "yellow": encode_image(colorize_mask((255, 255, 0), (255, 255, 255))),
    "gray": encode_image(np.where(MASK, 128, 255).astype(np.uint8)),
    "palette": encode_palette_image(MASK, [255, 255, 255, 0, 0, 0]),
    "jpeg": encode_image(255 - WHITE_MASK, "JPEG", quality=90),
}
LARGE_MASKS = {"at_the_edge": np.hypot(X - 0.8, Y) < 0.7, "all_but_the_corners": np.hypot(X, Y) < 1.25}


def find_mismatches(expected_masks):
    """Return the ids whose stored native mask differs from `expected_masks`."""
    return [
        name for name, mask in expected_masks.items() if not np.array_equal(read_native_mask("store.zarr", name), mask)
    ]


@pytest.mark.parametrize("bright_mask_count", [0, 30])
def test_dark_lesion_on_white_is_inverted(build_store, bright_mask_count):
    write_pairs(**DARK_MASKS)
    for seed in range(bright_mask_count):
        write_pair(f"data/images/{seed}.jpg", f"data/masks/{seed}.png", seed + 10)
    report = build_store()
    assert report.failed == {}
    assert sorted(report.plan.dark_masks) == sorted(DARK_MASKS)
    assert find_mismatches(dict.fromkeys(DARK_MASKS, MASK)) == []


@pytest.mark.parametrize("is_inverted", [False, True])
def test_lesion_may_touch_the_border_or_fill_the_frame(build_store, is_inverted):
    for name, mask in LARGE_MASKS.items():
        write_pairs(image=render_lesion(mask), **{name: encode_image(mask ^ is_inverted)})
    assert build_store().failed == {}
    assert find_mismatches(LARGE_MASKS) == []


def test_blank_mask_among_dark_masks_fails_until_lesion_is_set(build_store):
    write_pairs(black=255 - WHITE_MASK, blank=np.full_like(WHITE_MASK, 255))
    assert "--lesion dark or --lesion bright" in format_as_options(build_store().failed["blank"])
    assert build_store(lesion="dark").failed == {}
    assert find_mismatches({"black": MASK, "blank": np.zeros_like(MASK)}) == []


def test_store_keeps_lesion_option(build_store):
    write_pairs(a=255 - WHITE_MASK)
    build_store(lesion="dark")
    assert build_store().built == 0


def test_changing_lesion_option_recomputes_only_masks(build_store):
    write_pairs(a=255 - WHITE_MASK)
    build_store()
    before = open_store("store.zarr").rows[0].output_digests
    build_store(lesion="bright")
    after = open_store("store.zarr").rows[0].output_digests
    assert find_mismatches({"a": ~MASK}) == []
    assert {name for name in before if before[name] != after[name]} == {"mask", "native_mask"}


def test_orientation_is_inferred_for_each_mask(build_store):
    rgb, mask = generate_lesion(7, 144, 192)
    expected = {}
    for orientation, width in [(2, 128), (3, 128), (4, 128), (5, 96), (6, 96), (8, 96)]:
        crop = np.ascontiguousarray(mask[:96, :width])  # the lesion is off center
        masks = {f"upright{orientation}": crop, f"stored{orientation}": undo_orientation(crop, orientation)[0]}
        image = encode_with_orientation(np.ascontiguousarray(rgb[:96, :width]), orientation)
        write_pairs(image=image, **{name: encode_image(pixels) for name, pixels in masks.items()})
        expected |= dict.fromkeys(masks, crop)
    assert build_store().failed == {}
    assert find_mismatches(expected) == []


def test_ambiguous_orientation_fails_until_mask_orientation_is_set(build_store):
    mask = np.hypot(X - 0.4, Y) < 0.3
    write_pairs(image=encode_with_orientation(render_lesion(mask | mask[::-1, ::-1]), 3), a=encode_image(mask))
    assert "--mask-orientation" in format_as_options(build_store().failed["a"])
    for orientation, expected in (("stored", mask[::-1, ::-1]), ("upright", mask)):
        assert build_store(mask_orientation=orientation).failed == {}
        assert find_mismatches({"a": expected}) == []


def test_disagreeing_masks_fail_until_annotator_is_set(build_store):
    write_file("data/images/a.jpg", RGB)
    write_file("data/masks/ann/a.png", MASK)
    write_file("data/masks/bob/a.png", shifted := np.roll(MASK, 5, axis=1))
    assert "`annotator=`" in build_store().failed["a"]
    for annotator, expected in (("bob", shifted), ("union", MASK | shifted), ("majority", MASK & shifted)):
        assert build_store(annotator=annotator).failed == {}
        assert find_mismatches({"a": expected}) == []


def test_multiclass_mask_fails_until_lesion_is_set(build_store):
    write_pairs(a=MASK + 2 * STRIPE)
    assert "`lesion=`" in build_store().failed["a"]
    assert build_store(lesion="1").failed == {}
    assert find_mismatches({"a": MASK}) == []


@pytest.mark.parametrize(
    "masks",
    [
        {"a": MASK + 2 * STRIPE, "b": 2 * STRIPE},
        {"a": MASK, "b": 2 * MASK},
        {"a": MASK + 255 * STRIPE, "b": 255 * STRIPE},
    ],
    ids=["one of two classes", "a class in each file", "only ignore"],
)
def test_two_valued_mask_fails_in_a_source_with_several_classes(build_store, masks):
    write_pairs(**masks)
    assert "this source's masks have several classes" in build_store().failed["b"]


def test_binary_mask_is_built_beside_one_multiclass_mask(build_store):
    write_pairs(a=255 * MASK, b=255 * MASK + 128 * STRIPE)
    assert list(build_store().failed) == ["b"]


@pytest.mark.parametrize("other_value", [2, 255])
def test_mask_with_only_another_class_is_empty(build_store, other_value):
    write_pairs(a=MASK + other_value * STRIPE, b=other_value * STRIPE)
    assert build_store(lesion="1").plan.empty_masks == ["b"]


@pytest.mark.parametrize("has_class_list", [False, True])
def test_mask_with_only_the_ignore_index_is_empty(build_store, has_class_list):
    write_pairs(MMSEGMENTATION, a=MASK, b=255 * MASK)
    if has_class_list:
        write_file("data/class_names.txt", "_background_\nlesion\n")
    assert build_store().plan.empty_masks == ["b"]


@pytest.mark.parametrize("others", [{}, {"a": MASK + 2 * STRIPE}], ids=["alone", "beside class masks"])
def test_binary_mask_without_the_lesion_value_fails(build_store, others):
    write_pairs(b=255 * MASK, **others)
    error = format_as_options(build_store(lesion="1").failed["b"])
    assert "none of the values in --lesion" in error
    assert "0, 255" in error


def test_status_counts_empty_and_full_masks(build_store, run_cli):
    write_pairs(a=255 * MASK, b=0 * MASK, c=np.full_like(WHITE_MASK, 255), d=0 * MASK)
    build_store()
    assert "Masks: 2 empty, 1 full" in run_cli("prep", "status", "--store", "store.zarr").stdout


def test_blank_mask_with_unknown_suffix_is_not_stored_as_an_image(build_store):
    write_file("data/x.jpg", RGB)
    write_file("data/x_streaks.png", 0 * WHITE_MASK)
    assert list(build_store().failed) == ["x_streaks"]


def test_image_without_mask_is_stored_but_not_selected_as_masked(build_store):
    write_pair("data/images/a.jpg", "data/masks/a.png", 0)
    write_pair("data/images/b.jpg", None, 1)
    assert build_store().plan.without_mask == ["b"]
    store = open_store("store.zarr")
    assert set(store.select()) - set(store.select(masked=True)) == {1}
