"""The digest of a predicted mask, and the copy of its provenance record in the PNG file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.decode import open_image
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.spec import PREDICTION_TAG
from dermprep.pipeline.provenance.records import ProvenanceRecord, decode_records

RECORD_TAG = "dermprep-origin"
LABELS_TAG = "dermprep-labels"  # in a label map, the digest of its indices
MIN_DISTINCTIVE_EDGES = 16


def compute_mask_digest(mask: RunLengthMask) -> str:
    """Digest the size and the pixels of `mask`."""
    return compute_digest(mask.to_text().encode())


def is_distinctive(mask: RunLengthMask) -> bool:
    """Return whether `mask` is too complex for an annotator and a model to produce independently."""
    return len(mask.edges) >= MIN_DISTINCTIVE_EDGES


def is_unedited_label_map(content: bytes, name: str) -> bool:
    """Return whether the image file `content` is a label map whose indices are those that were predicted."""
    with open_image(content, name) as image:
        return image.info.get(LABELS_TAG) == compute_digest(image.tobytes())


def encode_tags(record: ProvenanceRecord) -> dict[str, str]:
    """Return the PNG text chunks that hold `record`."""
    return {PREDICTION_TAG: record.mask_digest, RECORD_TAG: msgspec.json.encode(record).decode()}


def decode_tags(tags: Mapping[Any, Any]) -> ProvenanceRecord | None:
    """Return the record in the metadata `tags` of a decoded image, if there is one."""
    return next(decode_records(str(tags.get(RECORD_TAG, "")).encode()), None)


def verify_embedded_record(content: bytes, name: str) -> ProvenanceRecord | None:
    """Return the record in the image file `content`, if its pixels are still those that were predicted."""
    with suppress(InvalidImageError), open_image(content, name) as image:
        if LABELS_TAG in image.info:
            return decode_tags(image.info) if is_unedited_label_map(content, name) else None
        if mask_digest := image.info.get(PREDICTION_TAG):
            mask = RunLengthMask.from_array(np.asarray(image.convert("L")) > 0)
            if compute_mask_digest(mask) == mask_digest:
                return decode_tags(image.info) or ProvenanceRecord()  # release 0.1 stored only the digest
    return None
