"""Writing and reading the provenance of predicted masks. They are matched to images by content, never by name.

The model's encoded training set is saved too, so that its masks can be scored without the run directory. Like a mask's
record, it is kept both in the output directory and in the per-user state directory.

`prep status` imports this module, so the modules that need NumPy or numba are imported inside functions.
"""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dermprep.pipeline.datasets.pairing import is_provenance_log
from dermprep.pipeline.datasets.tables.review import MaskKey
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.filesystem import HIDDEN_PREFIX, write_atomically
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.masks.spec import PREDICTION_TAG
from dermprep.pipeline.provenance.outputs import OutputDirectory
from dermprep.pipeline.provenance.records import (
    ProvenanceRecord,
    append_record,
    decode_records,
    get_user_directory,
    get_user_log,
)
from dermprep.pipeline.source_files import SourceFile, is_hidden, list_files, locate_file

if TYPE_CHECKING:
    from dermprep.pipeline.masks.decode import DecodedMask
    from dermprep.pipeline.masks.rle import RunLengthMask
    from dermprep.pipeline.masks.segmentation import Segmentation

# In the per-user log, these precede the digest of one class of a prediction with several, and that of their union.
_CLASS_PREFIX = "class:"
_UNION_PREFIX = "union:"


@dataclass(frozen=True)
class Prediction:
    """A mask file from `predict`, edited or not. `digest` is that of its current bytes."""

    file: SourceFile
    digest: str
    record: ProvenanceRecord


class PredictionIndex:
    """Recognizes unedited predictions, whether or not their files still have their metadata."""

    def __init__(self, records: Iterable[ProvenanceRecord] = ()) -> None:
        self.model_ids: dict[str, str] = {}  # by mask digest
        self._records: dict[tuple[str, str], list[ProvenanceRecord]] = defaultdict(list)  # by mask and input digest
        for record in records:
            self.model_ids[record.mask_digest] = record.model_id or self.model_ids.get(record.mask_digest, "")
            if record.input_digest:
                self._records[record.mask_digest, record.input_digest].append(record)

    def is_prediction(
        self, mask: DecodedMask, file: SourceFile, image_content: bytes, has_classes: bool = False
    ) -> bool:
        """Return whether `mask`, decoded from `file`, is an unedited prediction for the image file `image_content`.

        A distinctive mask is identified by its pixels. A simple one, such as an empty mask, could also be an
        annotator's, so it must have been predicted from this image, before `file` was written. If the store
        `has_classes`, changing only a region's class is an edit too.
        """
        from dermprep.pipeline.provenance.masks import (
            LABELS_TAG,
            compute_mask_digest,
            is_distinctive,
            is_unedited_label_map,
        )

        if LABELS_TAG in mask.tags:  # `mask` may be only some of its classes
            return is_unedited_label_map(file.read_bytes(), file.name)
        tag = mask.tags.get(PREDICTION_TAG)
        if tag is None and not self.model_ids:
            return False
        mask_digest = compute_mask_digest(mask.rle_mask)
        parts = [part for part in (mask.class_masks or {}).values() if part.area]
        if any(map(is_distinctive, parts)):
            if all(_CLASS_PREFIX + compute_mask_digest(part) in self.model_ids for part in parts):
                return True
            if has_classes and _UNION_PREFIX + mask_digest in self.model_ids:
                return False
        if mask_digest == tag:
            return True
        if mask_digest not in self.model_ids:
            return False
        if is_distinctive(mask.rle_mask):
            return True
        records = self._records.get((mask_digest, compute_digest(image_content)), ())
        return any(_is_possible_copy(file, record) for record in records)


def is_accepted(mask: DecodedMask, file: SourceFile, image_content: bytes, accepted_masks: Container[MaskKey]) -> bool:
    """Return whether the unedited prediction `mask`, decoded from `file`, was accepted for this image file."""
    from dermprep.pipeline.provenance.masks import LABELS_TAG, compute_mask_digest

    if LABELS_TAG in mask.tags:
        digests = [mask.tags[LABELS_TAG]]
    elif file.location:
        digests = [_add_class_name(compute_mask_digest(mask.rle_mask), file.name)]
    else:  # shapes from an annotation file, of which `mask` may be only some classes
        digests = [compute_mask_digest(mask.rle_mask), mask.tags.get(PREDICTION_TAG, "")]
    image_digest = compute_digest(image_content)
    return any(MaskKey(image_digest, digest) in accepted_masks for digest in digests)


def register_mask(record: ProvenanceRecord, mask: RunLengthMask) -> ProvenanceRecord:
    """Return `record` with the digest of `mask`, and copy it to the per-user log without any file name or image id."""
    from dermprep.pipeline.provenance.masks import compute_mask_digest, is_distinctive

    record = replace(record, mask_digest=compute_mask_digest(mask))
    if is_distinctive(mask):
        user_record = ProvenanceRecord(mask_digest=record.mask_digest, model_id=record.model_id)
    else:
        user_record = replace(record, name="", image_id="")
    with suppress(OSError):  # a read-only home directory
        append_record(get_user_log(), user_record)
    return record


def write_mask_png(directory: OutputDirectory, record: ProvenanceRecord, mask: RunLengthMask) -> str:
    """Write `mask` to the file ``record.name``, in the ISIC Challenge's format. Return its digest for a review."""
    from dermprep.pipeline.masks.png import encode_mask_png
    from dermprep.pipeline.provenance.masks import encode_tags

    record = register_mask(record, mask)
    # Without the timestamp, the same model and image always give the same bytes.
    directory.write_file(record, encode_mask_png(mask, encode_tags(replace(record, timestamp=0.0))))
    return _add_class_name(record.mask_digest, record.name)


def register_classes(record: ProvenanceRecord, segmentation: Segmentation, class_count: int) -> ProvenanceRecord:
    """As `register_mask` for the foreground. With a `class_count` over 1, each class is logged too, in any order."""
    from dermprep.pipeline.provenance.masks import compute_mask_digest, is_distinctive

    record = register_mask(record, segmentation.foreground)
    if class_count > 1 and any(map(is_distinctive, segmentation.masks)):
        digests = [_CLASS_PREFIX + compute_mask_digest(mask) for mask in segmentation.masks if mask.area]
        with suppress(OSError):  # a read-only home directory
            for digest in (*digests, _UNION_PREFIX + record.mask_digest):
                append_record(get_user_log(), ProvenanceRecord(mask_digest=digest, model_id=record.model_id))
    return record


def write_label_png(directory: OutputDirectory, record: ProvenanceRecord, segmentation: Segmentation) -> list[str]:
    """Write the exclusive classes of `segmentation` to the file ``record.name``, as indices with a palette.

    Return its digests for a review: that of the indices, and that of the foreground for a copy without metadata.
    """
    from dermprep.pipeline.images.decode import encode_png
    from dermprep.pipeline.plotting import get_class_palette
    from dermprep.pipeline.provenance.masks import LABELS_TAG, encode_tags

    record = register_classes(record, segmentation, len(segmentation.masks))
    labels = segmentation.to_label_map()
    tags = encode_tags(replace(record, timestamp=0.0)) | {LABELS_TAG: compute_digest(labels)}
    directory.write_file(record, encode_png(labels, tags, get_class_palette(len(segmentation.masks))))
    return [tags[LABELS_TAG], record.mask_digest]


def add_user_log(logs: list[SourceFile]) -> tuple[SourceFile, ...]:
    """Return the provenance `logs`, followed by the per-user log."""
    return (*logs, locate_file(str(get_user_log()), "predictions"))


@lru_cache(1)
def load_prediction_index(logs: tuple[SourceFile, ...]) -> PredictionIndex:
    """Index the predicted masks in the provenance `logs`."""
    return PredictionIndex(record for log in logs for record in _read_mask_records(log))


def read_records_by_name(files: Sequence[SourceFile]) -> dict[str, ProvenanceRecord]:
    """Return the latest record of each mask in the logs among `files`, by the mask's name in that listing."""
    return {
        log.name[: log.name.rfind("/") + 1] + record.name: record
        for log in filter(is_provenance_log, files)
        for record in _read_mask_records(log)
    }


def find_predictions(directory: str) -> dict[str, list[Prediction]]:
    """Return the masks from `predict` in `directory`, edited or not, by the digest of their image file."""
    files = list_files(directory)
    records = read_records_by_name(files)
    masks = [file for file in files if file.name.lower().endswith(".png") and not is_hidden(file.name)]
    predictions: dict[str, list[Prediction]] = {}
    for file in masks:
        content = file.read_bytes()
        if record := _read_embedded_record(content, file.name) or records.get(file.name):
            predictions.setdefault(record.input_digest, []).append(Prediction(file, compute_digest(content), record))
    if not predictions:
        examples = format_truncated_list([file.name for file in masks], 2)
        details = f" Its PNG files, such as {examples}, have no such record." if masks else ""
        raise DermprepError(
            f"{directory} holds no mask that records which image it was predicted from.{details} "
            "Write them with `dermprep predict`. Ground-truth masks belong in the source."
        )
    return predictions


def require_one_model(directory: object, model_ids: Mapping[str, str]) -> str:
    """Return the model of all masks in `directory`, or raise if there are several.

    `model_ids` is by file name, and has "" for a mask with no provenance.
    """
    names = defaultdict(list)
    for name, model_id in model_ids.items():
        names[f"model {model_id}" if model_id else "another tool"].append(name)
    if len(names) > 1:
        groups = "; ".join(
            f"{len(group)} from {model} ({format_truncated_list(group, 2)})" for model, group in names.items()
        )
        raise DermprepError(
            f"{directory} holds masks from several models or settings: {groups}. "
            "Put each model's masks in a separate directory."
        )
    return next(iter(model_ids.values()), "")


def save_training_set(model_id: str, content: bytes, directory: Path | None = None) -> None:
    """Store `content` for the user, and in `directory` if it is set. An existing file is kept."""
    if directory and not (path := directory / _get_training_set_name(model_id)).exists():
        write_atomically(path, content)
    if not (path := _get_user_training_set_path(model_id)).exists():
        with suppress(OSError):  # a read-only home directory
            write_atomically(path, content)


def read_training_set(model_id: str, files: Iterable[SourceFile] = ()) -> bytes:
    """Return what was stored for `model_id` among `files`, or else for the user. Return b"" if there is nothing."""
    name = _get_training_set_name(model_id)
    with suppress(OSError):
        file = next((file for file in files if file.name.endswith(name)), None)
        return file.read_bytes() if file else _get_user_training_set_path(model_id).read_bytes()
    return b""


def _add_class_name(mask_digest: str, file_name: str) -> str:
    """Overlapping classes have one file each. The digest of one must not match that of another with equal pixels."""
    _, separator, class_name = file_name.rpartition("/")[2].rpartition("_attribute_")
    return compute_value_digest(mask_digest, class_name) if separator else mask_digest


def _is_possible_copy(file: SourceFile, record: ProvenanceRecord) -> bool:
    """Return whether `file` could be a copy of the prediction in `record`."""
    if not file.location:  # shapes from an annotation file. Releases up to 0.4 recorded polygons with no name
        return record.is_polygon or not (record.name or record.timestamp)
    with suppress(OSError):  # a URL has no modification time
        return os.stat(file.location).st_mtime >= record.timestamp
    return True


def _read_mask_records(log: SourceFile) -> Iterator[ProvenanceRecord]:
    with suppress(OSError):
        yield from (record for record in decode_records(log.read_bytes()) if record.mask_digest)


def _read_embedded_record(content: bytes, name: str) -> ProvenanceRecord | None:
    from dermprep.pipeline.images.decode import open_image
    from dermprep.pipeline.provenance.masks import decode_tags

    with suppress(InvalidImageError), open_image(content, name) as image:
        return decode_tags(image.info)
    return None


def _get_training_set_name(model_id: str) -> str:
    return f"{HIDDEN_PREFIX}model-{model_id}"


def _get_user_training_set_path(model_id: str) -> Path:
    return get_user_directory() / "models" / _get_training_set_name(model_id)
