"""Which files of a custom directory are masks, and which images they belong to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermprep.pipeline.datasets.directories import list_directory
from dermprep.pipeline.source_files import SourceFile
from tests.helpers import write_file
from tests.pipeline.datasets.helpers import get_mask_counts, list_data, plan_source, write_placeholder_files
from tests.pipeline.masks.helpers import RGB, WHITE_MASK

STEMS = st.tuples(
    st.sampled_from(["", "p1/", "p2/"]),
    st.text("ABCé =", min_size=1, max_size=2),
    st.text("0123456789", min_size=1, max_size=2),
).map("".join)


@given(
    st.dictionaries(STEMS, st.booleans(), min_size=1),
    st.sampled_from(["", "_segmentation", "_mask", "_lesion", "-seg"]),
    st.sampled_from([("images/", "masks/"), ("", ""), ("train/imgs/", "train/labels/")]),
    st.randoms(use_true_random=False),
)
def test_masks_are_paired_by_id_in_any_file_order(has_mask, suffix, directories, random):
    images = {stem: f"{directories[0]}{stem}.jpg" for stem in has_mask}
    masks = {stem: f"{directories[1]}{stem}{suffix}.png" for stem in has_mask if has_mask[stem]}
    names = [*images.values(), *masks.values(), "Thumbs.db"]
    random.shuffle(names)
    listing = list_directory([SourceFile(name, name) for name in names], "root")
    pairs = {entry.id: (entry.image.name, entry.masks[0].name if entry.masks else None) for entry in listing.entries}
    assert pairs == {stem: (images[stem], masks.get(stem)) for stem in has_mask}
    assert listing.ignored == {"not an image": ["Thumbs.db"]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["imgs_part_1/a.png", "masks/a_mask.png"], [1]),
        (["test/images/a.png", "train/masks/a.png"], [0]),
        (["images/ann/a.png", "images/bob/b.png", "masks/ann/a.png", "masks/cy/b.png"], [1, 0]),
        (["ann/a.png", "bob/a.png", "masks/a.png"], [0, 0]),
    ],
)
def test_mask_pairs_across_directories_only_by_a_unique_stem(names, expected):
    write_placeholder_files(*names)
    assert get_mask_counts(plan_source()) == expected


def test_image_suffix_is_ignored_in_pairing():
    write_placeholder_files("a_orig.jpg", "a_contour.png")
    assert get_mask_counts(plan_source()) == [1]


def test_numbered_masks_beside_image_are_paired():
    write_placeholder_files("a.jpg", "a_mask1.png", "a_mask2.png")
    assert get_mask_counts(plan_source()) == [2]


def test_mask_of_missing_image_is_not_an_annotator_mask():
    write_placeholder_files("images/a.jpg", "masks/a_2.png")
    assert plan_source().ignored == {"a mask with no image": ["masks/a_2.png"]}


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_natural_image_named_like_a_mask_is_an_image(extension):
    write_file("data/arm.jpg", RGB)
    write_file(f"data/arm_lesion.{extension}", RGB[::-1])
    write_file("data/leg.jpg", RGB)
    write_file(f"data/leg_lesion.{extension}", WHITE_MASK)
    mask_counts = {entry.id: len(entry.masks) for entry in plan_source().entries.values()}
    assert mask_counts == {"arm": 0, "arm_lesion": 0, "leg": 1}


def test_voc_layout_gives_class_mask_and_split():
    directories = ("JPEGImages/a.jpg", "SegmentationClass/a.png", "SegmentationObject/a.png")
    write_placeholder_files(*(f"VOC2012/{name}" for name in directories))
    write_file("data/VOC2012/ImageSets/Segmentation/val.txt", "a\n")
    (entry,) = plan_source().entries.values()
    assert (entry.id, entry.split) == ("a", "validation")
    assert [mask.name for mask in entry.masks] == ["VOC2012/SegmentationClass/a.png"]


def test_palette_copy_of_annotation_is_not_an_image():
    write_placeholder_files("Images/a.png", "Annotations/a.png", "Palette/a.png")
    assert list_data().ignored == {"a visualization of annotations": ["Palette/a.png"]}


def test_trainval_directory_beside_test_directory_gives_no_test_images():
    write_placeholder_files("Images/TrainVal/a.png", "Images/Test/b.png")
    assert "test" not in list_data().split_fractions
