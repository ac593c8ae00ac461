"""Set operations on RLE masks, and the fusion of several annotators' class masks."""

from collections.abc import Sequence

from dermprep.pipeline.masks.rle import RunLengthMask, unite_masks
from dermprep.pipeline.masks.segmentation import Segmentation


def remove_overlaps(masks: Sequence[RunLengthMask]) -> list[RunLengthMask]:
    """Return `masks` without the pixels that a later one covers."""
    disjoint = [masks[-1]]
    for mask in reversed(masks[:-1]):
        disjoint.insert(0, mask - unite_masks(disjoint))
    return disjoint


def fuse_annotations(annotations: Sequence[Segmentation], min_count: int, overlap: bool) -> Segmentation:
    """Give each class the pixels on which at least `min_count` of `annotations` agree.

    A pixel is ignored if it lacks those votes, but would have them together with the votes to ignore it. Unless classes
    may `overlap`, so is a pixel that has `min_count` votes for the foreground, but for no class or for several.
    """
    if overlap:
        by_class = [
            fuse_annotations(
                [Segmentation((x.masks[i],), (x.ignore_masks[i],)) for x in annotations], min_count, overlap=False
            )
            for i in range(len(annotations[0].masks))
        ]
        return Segmentation(tuple(x.masks[0] for x in by_class), tuple(x.ignore_masks[0] for x in by_class))
    votes_by_class = zip(*(annotation.masks for annotation in annotations), strict=True)
    voted = [RunLengthMask.from_votes(votes, min_count) for votes in votes_by_class]
    conflicts = RunLengthMask.from_votes(voted, 2)
    class_masks = tuple(mask - conflicts for mask in voted)
    marked = [unite_masks([*annotation.masks, annotation.ignore_masks[0]]) for annotation in annotations]
    ignore_mask = RunLengthMask.from_votes(marked, min_count) - unite_masks(class_masks)
    return Segmentation(class_masks, (ignore_mask,) * len(class_masks))
