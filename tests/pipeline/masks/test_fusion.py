"""Fusing the class masks of several annotators."""

import numpy as np
import pytest

from dermprep.pipeline.masks.fusion import fuse_annotations
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation


def parse_row(row):
    """Parse one row of pixels: ``a``, ``b`` or ``c`` for a class, ``.`` for background and ``?`` for ignore."""
    *class_masks, ignore_mask = (RunLengthMask.from_array(np.array([list(row)]) == symbol) for symbol in "abc?")
    return Segmentation(tuple(class_masks), (ignore_mask,) * 3)


def format_masks(masks):
    return [mask.to_text() for mask in (*masks.masks, *masks.ignore_masks)]


@pytest.mark.parametrize(
    ("rows", "min_count", "expected"),
    [
        (["aa.b", "a..b", "bb.."], 2, "a?.b"),
        (["a", "b", "c"], 2, "?"),
        (["aa.?", "a???", "?..."], 2, "a?.?"),
        (["aa..?", "b.b?a"], 1, "?ab?a"),
    ],
    ids=["majority", "no majority class", "ignore votes", "union"],
)
def test_exclusive_classes_are_fused_and_conflicts_are_ignored(rows, min_count, expected):
    fused = fuse_annotations(list(map(parse_row, rows)), min_count, overlap=False)
    assert format_masks(fused) == format_masks(parse_row(expected))


def test_union_keeps_overlapping_classes():
    fused = fuse_annotations([parse_row("a"), parse_row("b")], 1, overlap=True)
    assert [mask.area for mask in fused.masks] == [1, 1, 0]
