"""Choosing the images that one call of `predict` segments, and the box prompts of each."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from dermprep.model.inference.writers import MaskFormat, find_mask_records
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.progress import logger
from dermprep.pipeline.provenance.records import ProvenanceRecord

type Prompts = Mapping[str, Sequence[Box]]  # by image id


def select_prompts(
    entries: Sequence[Entry],
    requested: Prompts | None,
    mask_format: MaskFormat,
    listed_ids: Collection[str],
    overwrite: bool,
) -> Prompts:
    """Return the boxes, possibly none, of each of `entries` that is to be segmented.

    Parameters
    ----------
    requested
        The boxes from the caller's table. If there is a table, an image without a box keeps its existing mask.
        Otherwise every image is segmented, with the boxes of its existing mask.
    mask_format
        The format and the directory of the masks.
    listed_ids
        The ids that the directory's table of predictions lists. An interrupted call has not listed its masks.
    overwrite
        Segment every image, with only the `requested` boxes.
    """
    records_by_id = find_mask_records(mask_format.directory, mask_format.classes, entries)
    prompts = dict(requested or {})
    earlier_prompts = {}
    for entry in entries:
        records = records_by_id[entry.id]
        if requested is not None and records and mask_format.name not in records and not overwrite:
            format_name = next(iter(records))
            raise DermprepError(
                f"{mask_format.directory.path} holds the mask of {entry.id} in the {format_name} format. "
                f"Nothing was written. Pass `format={format_name!r}`, or another `out=`."
            )
        if entry.id in prompts:
            continue
        latest = max(records.values(), key=lambda record: record.timestamp, default=None)
        is_kept = requested is not None and not overwrite and entry.id in listed_ids
        if not (is_kept and latest and _is_from_image(latest, entry)):
            prompts[entry.id] = ()
            if latest and latest.boxes:
                earlier_prompts[entry.id] = tuple(Box(*values) for values in latest.boxes)
    if earlier_prompts:
        examples = format_truncated_list(earlier_prompts, 3)
        if overwrite:
            logger.warning("`overwrite=True` discards the box prompts of %s.", examples)
        else:
            logger.info("Reusing the box prompts of %s. `overwrite=True` discards them.", examples)
            prompts |= earlier_prompts
    return prompts


def _is_from_image(record: ProvenanceRecord, entry: Entry) -> bool:
    with suppress(InvalidImageError, OSError):  # an unreadable image is reported when it is processed
        return record.input_digest == compute_digest(entry.image.read_bytes())
    return False
