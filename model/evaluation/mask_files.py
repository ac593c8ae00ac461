"""Matching any tool's mask files to a store's images, and reading them. Imports no torch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dermprep.pipeline.datasets.pairing import Listing
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.images.decode import open_image
from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.masks.class_files import CLASS_LIST_NAME, decode_class_list, get_attribute_suffixes
from dermprep.pipeline.masks.decode import DecodedMask, decode_mask
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import PREDICTION_TAG, has_class_names
from dermprep.pipeline.predicted_masks import (
    add_user_log,
    load_prediction_index,
    read_records_by_name,
    read_training_set,
)
from dermprep.pipeline.provenance.masks import compute_mask_digest, decode_tags, is_distinctive
from dermprep.pipeline.provenance.records import ProvenanceRecord
from dermprep.pipeline.source_files import SourceFile, list_files
from dermprep.pipeline.store.reader import Store

_MASK_SUFFIX_PATTERN = re.compile(
    r"([_ .-]?(mask|segmentation|prediction)|[_ .-](seg|pred|predicted|out|output|lesion|orig))+$"
)
_IGNORED_SUFFIXES = ("_overlay", "_superpixels")


@dataclass(frozen=True)
class LoadedMask:
    """The mask of one image, at the image's native size."""

    segmentation: Segmentation  # empty if there is an error
    error: str = ""
    was_resized: bool = False
    name: str = ""  # of its file
    model_id: str = ""  # empty unless `predict` wrote the file
    was_edited: bool = False  # whether its pixels have changed since `predict` wrote it
    was_prompted: bool = False  # whether `predict` had a box for it


class MaskDirectory:
    """The mask files in `path`, matched to the rows of `store`.

    A file's stem is its image's id, with an optional suffix such as ``_pred``. Bright pixels are lesion, unless
    `lesion` specifies otherwise. If the store has several classes, a file holds their indices; or, if they overlap,
    each class has a file with the suffix ``_attribute_<class>``.
    """

    def __init__(self, path: StrPath, store: Store, lesion: str | None = None) -> None:
        if has_class_names(lesion):
            raise DermprepError(f"`lesion={lesion!r}` must be dark, bright, or a list of values or colors.")
        self.store = store
        self.classes = store.parameters.target_classes
        self.has_label_maps = len(self.classes.names) > 1 and not self.classes.overlap
        if lesion and self.has_label_maps:
            raise DermprepError(f"`lesion={lesion!r}` has no effect: the masks of {store} have several classes.")
        self._suffixes = (
            [x.casefold() for x in get_attribute_suffixes(self.classes.names)] if self.classes.overlap else [""]
        )
        self.lesion = lesion
        self.files: dict[int, list[SourceFile]] = defaultdict(list)  # by row index
        self.unmatched_names: list[str] = []
        self._rows_by_id = _index_rows(store, lambda image_id: {image_id})
        self._rows_by_alias = _index_rows(store, _get_id_aliases)
        self._all_files = list_files(resolve_location(path))
        if self.has_label_maps:
            self._check_class_lists()
        self._records = read_records_by_name(self._all_files)
        self._user_index = load_prediction_index(add_user_log([]))
        for file in Listing().filter_image_files(self._all_files):
            stem = _get_stem(file)
            rows = (self._find_row(stem.removesuffix(suffix)) for suffix in self._suffixes if stem.endswith(suffix))
            row = next((row for row in rows if row is not None), None)
            if row is not None:
                self.files[row].append(file)
            elif not stem.endswith(_IGNORED_SUFFIXES):
                self.unmatched_names.append(file.name)

    def load_mask(self, row: int) -> LoadedMask:
        """Return the mask for the row index `row`, or an empty mask with the error that prevents its use."""
        record = self.store.rows[row]
        try:
            parts = [self._load_file(row, suffix) for suffix in self._suffixes]
        except InvalidImageError as error:
            empty = RunLengthMask.create_empty(record.height, record.width)
            return LoadedMask(Segmentation.from_masks([empty] * len(self.classes.names)), str(error))
        segmentation = Segmentation.from_masks([mask for part in parts for mask in part.segmentation.masks])
        return replace(parts[0], segmentation=segmentation, was_edited=any(part.was_edited for part in parts))

    def _load_file(self, row: int, suffix: str) -> LoadedMask:
        """Return the classes in the file of `row` whose stem ends in `suffix`."""
        record = self.store.rows[row]
        mask = self._read_unique_mask(row, suffix)
        provenance = self._find_provenance(mask)
        if provenance.input_digest not in ("", record.file_digest):
            raise InvalidImageError(f"{mask.name} was predicted from another file than the store's")
        was_edited = bool(provenance.mask_digest) and provenance.mask_digest != compute_mask_digest(mask.rle_mask)
        loaded_mask = self._align_mask(mask, row)
        return replace(
            loaded_mask,
            name=mask.name,
            model_id=provenance.model_id,
            was_edited=was_edited,
            was_prompted=bool(provenance.boxes),
        )

    def read_training_set(self, model_id: str) -> bytes:
        """Return the encoded training set that `predict` stored for `model_id`, or b""."""
        return read_training_set(model_id, self._all_files)

    def _check_class_lists(self) -> None:
        """Raise if a class list among the files gives the indices another meaning than the store does."""
        for file in self._all_files:
            if file.name.rpartition("/")[2] == CLASS_LIST_NAME:
                names = decode_class_list(file.read_bytes())
                if [name.casefold() for name in names] != [name.casefold() for name in self.classes.names]:
                    raise DermprepError(
                        f"{file.name} lists the classes {','.join(names)}, and {self.store} has "
                        f"{','.join(self.classes.names)}. Build a store with the same `classes=`, in the same order."
                    )

    def _find_row(self, stem: str) -> int | None:
        """Return the row whose id is the longest path suffix of `stem`, or else the row with `stem` as an alias."""
        parts = stem.split("/")
        lookups = [("/".join(parts[start:]), self._rows_by_id) for start in range(len(parts))]
        for name, rows_by_name in [*lookups, (stem, self._rows_by_alias)]:
            for candidate in (name, _MASK_SUFFIX_PATTERN.sub("", name)):
                if len(rows_by_name.get(candidate, ())) == 1:
                    return rows_by_name[candidate][0]
        return None

    def _find_provenance(self, mask: DecodedMask) -> ProvenanceRecord:
        """Search the file, the directory's log and the per-user log. Another tool's mask gets an empty record."""
        if record := decode_tags(mask.tags) or self._records.get(mask.name):
            return record
        if self._user_index.model_ids and is_distinctive(mask.rle_mask):
            return ProvenanceRecord(model_id=self._user_index.model_ids.get(compute_mask_digest(mask.rle_mask), ""))
        return ProvenanceRecord()

    def _read_unique_mask(self, row: int, suffix: str) -> DecodedMask:
        """Read the files of `row`, skipping those that are not masks: the image itself may have the same stem."""
        masks = []
        last_error = InvalidImageError(f"there is no file{suffix and f' ending in {suffix}'}")
        for file in (file for file in self.files.get(row, ()) if _get_stem(file).endswith(suffix)):
            try:
                if self.has_label_maps:
                    masks.append(_decode_label_map(file, len(self.classes.names)))
                else:
                    masks.append(decode_mask(file.read_bytes(), file.name, self.lesion, may_lack_lesion=True))
            except InvalidImageError as error:
                last_error = error
        if not masks:
            raise last_error
        if len({_get_segmentation(mask).to_text() for mask in masks}) > 1:
            names = format_truncated_list([mask.name for mask in masks])
            raise DermprepError(f"{self.store.ids[row]} has several masks: {names}. Pass a directory with one of them.")
        return masks[0]

    def _align_mask(self, mask: DecodedMask, row: int) -> LoadedMask:
        """Apply the polarity of `lesion` to `mask`, and resize it to the native size of `row`."""
        frame = self.store.get_frame(row)
        segmentation = _get_segmentation(mask)
        if self.lesion == "dark" and not (mask.is_alpha_mask or PREDICTION_TAG in mask.tags):
            segmentation = Segmentation.from_masks([mask.rle_mask.to_inverted()])
        height, width = frame.height, frame.width
        mask_height, mask_width = segmentation.shape
        if (mask_height, mask_width) == (height, width):
            return LoadedMask(segmentation)
        # A mask of the stored size is a prediction for an image of `prep export`, which shows only the crop.
        box = frame.crop if segmentation.shape == frame.content.shape else Box(0, 0, height, width)
        if (mask_height - mask_width) * (box.shape[0] - box.shape[1]) < 0:  # one is portrait, and the other landscape
            raise InvalidImageError(f"{mask.name} is {mask_width}x{mask_height}, and its image {width}x{height}")
        if mask_height * mask_width > math.prod(box.shape):
            segmentation = Segmentation.from_array(segmentation.to_resized_array(*box.shape))
        else:
            scores = np.stack([layer.to_array() for layer in segmentation.masks]).astype(np.float32)
            segmentation = Segmentation.from_exclusive_scores(
                scores, 127.5, lambda values, threshold: RunLengthMask.from_scores(values, threshold, *box.shape)
            )
        masks = [layer.to_embedded(box, height, width) for layer in segmentation.masks]
        return LoadedMask(Segmentation.from_masks(masks), was_resized=True)


def _get_stem(file: SourceFile) -> str:
    return file.name.rpartition(".")[0].casefold()


def _decode_label_map(file: SourceFile, class_count: int) -> DecodedMask:
    """Decode an image whose values are 0 for the background and 1 to `class_count` for the store's classes."""
    with open_image(file.read_bytes(), file.name) as image:
        labels = np.asarray(image)
        tags = image.info
    if labels.ndim != 2 or labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() <= class_count:
        raise InvalidImageError(f"{file.name} must hold the class indices 0 to {class_count}, in gray or a palette")
    segmentation = Segmentation.from_label_map(labels, class_count)
    return DecodedMask(file.name, segmentation.foreground, tags=tags, class_masks=dict(enumerate(segmentation.masks)))


def _get_segmentation(mask: DecodedMask) -> Segmentation:
    return Segmentation.from_masks(list(mask.class_masks.values()) if mask.class_masks else [mask.rle_mask])


def _index_rows(store: Store, get_names: Callable[[str], set[str]]) -> dict[str, list[int]]:
    """Return the row indices of `store` by each name that `get_names` derives from a case-folded image id."""
    rows_by_name = defaultdict(list)
    for row, record in enumerate(store.rows):
        for name in () if record.removed else get_names(record.id.casefold()):
            rows_by_name[name].append(row)
    return rows_by_name


def _get_id_aliases(image_id: str) -> set[str]:
    """Return the base name of `image_id`, and its nnU-Net case name."""
    return {image_id.rpartition("/")[2], re.sub(r"[^a-z0-9_-]", "_", image_id)}
