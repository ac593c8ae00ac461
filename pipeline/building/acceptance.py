"""Applying a review's decisions to a manifest, which records the predicted masks that are ground truth."""

from collections.abc import Mapping, Sequence

from dermprep.pipeline.datasets.pairing import MASK_ROLE, Entry, EntryLookup
from dermprep.pipeline.datasets.tables.review import ACCEPTED, Decision, apply_decisions, format_decision_counts
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.outputs.spec import find_dependents
from dermprep.pipeline.store.manifest import BLOCK_SIZE, Manifest


def apply_review(manifest: Manifest, entries: Mapping[int, Entry], decisions: Sequence[Decision] | None) -> str:
    """Update the accepted masks, invalidate the outputs that depend on a change, and return a line that describes it.

    `entries` are those of the source, by row index. If `decisions` is None, every acceptance is withdrawn.
    """
    previous = set(manifest.accepted_masks)
    accepted = set() if decisions is None else apply_decisions(previous, decisions)
    _check_source_has_masks(manifest, entries, decisions or ())
    manifest.accepted_masks = sorted(accepted)
    changed_images = {key.image_digest for key in accepted ^ previous}
    withdrawn_images = {key.image_digest for key in previous} - {key.image_digest for key in accepted}
    mask_outputs = find_dependents(manifest.specs, [MASK_ROLE])
    withdrawn_ids = []
    for index, row in enumerate(manifest.rows):
        if MASK_ROLE in row.roles and row.file_digest in changed_images:
            if row.is_mask_accepted and row.file_digest in withdrawn_images:
                withdrawn_ids.append(row.id)
            row.invalidate_outputs(mask_outputs, "the review of its mask changed")
            row.has_mask = False
            manifest.dirty_blocks.add(index // BLOCK_SIZE)
    description = f"Review: {'none' if decisions is None else format_decision_counts(decisions)}."
    if withdrawn_ids:
        description += f" {len(withdrawn_ids)} masks are no longer accepted: {format_truncated_list(withdrawn_ids, 3)}"
    return description


def _check_source_has_masks(manifest: Manifest, entries: Mapping[int, Entry], decisions: Sequence[Decision]) -> None:
    """Raise if masks were accepted, and none of their images has a mask in the source. New images have no digest."""
    accepted = [decision for decision in decisions if decision.value == ACCEPTED]
    masked = {index: entry for index, entry in entries.items() if entry.masks}
    image_digests = {manifest.rows[index].file_digest for index in masked}
    lookup = EntryLookup(list(masked.values()))
    ids = [decision.image_id for decision in accepted]
    if accepted and not (any(x.image_digest in image_digests for x in accepted) or any(lookup.match_names(ids))):
        raise DermprepError(
            f"{manifest.source} has no mask for the images that `review=` accepts ({format_truncated_list(ids, 3)}). "
            "Nothing was changed. Pass a `source=` that contains both the images and the output of `dermprep predict`."
        )
