"""Finding the annotation files in a directory, matching their annotations to images, and attaching them as masks."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from dermprep.pipeline.datasets.annotations.formats import (
    BRUSH_CATEGORY,
    ImageAnnotation,
    group_brush_files,
    is_coco,
    is_label_studio,
    is_labelme,
    is_yolo_file,
    parse_coco,
    parse_label_studio,
    parse_labelme,
    read_yolo,
    read_yolo_class_names,
)
from dermprep.pipeline.datasets.directories import is_brush_file
from dermprep.pipeline.datasets.names import SPLIT_ALIASES, tokenize_name
from dermprep.pipeline.datasets.pairing import Entry, EntryLookup, Listing
from dermprep.pipeline.datasets.paths import parse_file_paths
from dermprep.pipeline.datasets.spec import ClassMap
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.masks.spec import ALL_CLASSES, Annotation, ClassEncoding
from dermprep.pipeline.source_files import SourceFile

MAX_JSON_BYTES = 1 << 30

_ANNOTATION_KEY = re.compile(rb'"(annotations|images|shapes|categories|licenses)"\s*:')
_ANNOTATION_FILE_WORDS = {"annotations", "coco", "instances"}
_UPLOAD_PREFIX = re.compile(r"^.*/[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio adds it to an uploaded file's name
_ONLY_BOXES_MESSAGE = (
    "have only boxes, points, lines or tags, and boxes alone are not masks: {}. Export their annotations as polygons."
)
_NO_SHAPES_MESSAGE = (
    "are listed with no shape, and have no mask: {}. If they show no lesion, pass `unannotated='empty'`."
)


class AnnotationCollector:
    """Parses the annotation `files` of a directory named `root_name`, and matches them to the entries of `listing`.

    Attributes
    ----------
    annotations
        The annotations of each entry, by its index.
    errors
        The errors in files whose images are unknown.
    formats
        The names of the formats that were found.
    """

    def __init__(self, listing: Listing, files: Sequence[SourceFile], root_name: str) -> None:
        self.listing = listing
        self.files = files
        self.root_name = root_name
        self.annotations: dict[int, list[ImageAnnotation]] = defaultdict(list)
        self.errors: list[str] = []
        self.formats: set[str] = set()
        self._lookup = EntryLookup(listing.entries)
        self._task_images: dict[str, str] = {}

    @property
    def has_content(self) -> bool:
        return bool(self.annotations or self.errors)

    def get_classes(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        """Return the ids of each class name: of the classes that have contours, and of those that have boxes."""
        contour_classes, box_classes = defaultdict(set), defaultdict(set)
        for annotation in _flatten_annotations(self.annotations):
            for category, _ in (*annotation.shapes, *annotation.layers):
                contour_classes[category.key].add(category.id)
            for category in annotation.boxes:
                box_classes[category.key].add(category.id)
        return dict(contour_classes), dict(box_classes)

    def get_spellings(self) -> dict[str, str]:
        """Return each case-folded class name as the first annotation with that class writes it."""
        annotations = reversed(_flatten_annotations(self.annotations))
        return {category.key: category.name.strip() for x in annotations for category in x.categories}

    def read_files(self) -> None:
        text_files = [file for file in self.files if file.name.lower().endswith((".json", ".txt"))]
        brush_files = list(filter(is_brush_file, self.files))
        if not text_files and not brush_files:
            return
        indices_by_key = {entry.path: index for index, entry in enumerate(self.listing.entries)}
        yolo_candidates = []
        unpaired = []
        for file, path in zip(text_files, parse_file_paths(text_files, self.root_name), strict=True):
            entry_index = indices_by_key.get(path.key)
            if file.name.lower().endswith(".json"):
                self._read_json(file, entry_index)
            elif entry_index is not None:
                yolo_candidates.append((file, entry_index, path.role == "mask"))
            elif path.role == "mask" and is_yolo_file(file):
                unpaired.append(file)
        stems = [file.name.rpartition(".")[0] for file in unpaired]
        paired_indices = {index for _, index, _ in yolo_candidates}
        for file, indices in zip(unpaired, self._lookup.match_names(stems), strict=True):
            if len(indices) == 1 and indices[0] not in paired_indices:
                yolo_candidates.append((file, indices[0], True))
            else:
                self.listing.ignored["an annotation with no image"].append(file.name)
        self._read_yolo_files(yolo_candidates)
        self._read_brush_files(brush_files)

    def _read_json(self, file: SourceFile, entry_index: int | None) -> None:
        """`entry_index` is that of the image with the same path as `file`, if there is one."""
        if file.size > MAX_JSON_BYTES:
            raise DermprepError(
                f"{file.name} is over the limit of {MAX_JSON_BYTES >> 20} MiB for JSON. Split or move it."
            )
        data = file.read_bytes()
        try:
            annotations = self._parse_json(file, json.loads(data))
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            message = f"{file.name} cannot be read ({reason}). Correct or remove it."
            if entry_index is not None:
                self.listing.parsed_files.add(file.name)
                self._assign_annotation(
                    ImageAnnotation(file=file, image_name="", name=file.name, error=message), [entry_index]
                )
            elif _ANNOTATION_KEY.search(data[:100_000]) or _ANNOTATION_FILE_WORDS & {*tokenize_name(file.name)}:
                self.listing.parsed_files.add(file.name)
                self.errors.append(message)
            return
        if annotations:
            self.listing.parsed_files.add(file.name)
        if entry_index is not None and len(annotations) == 1:  # labelme's imagePath is stale if both were renamed
            self._assign_annotation(annotations[0], [entry_index])
            return
        for annotation, indices in zip(annotations, self._match_annotations(annotations), strict=True):
            self._assign_annotation(annotation, indices)

    def _parse_json(self, file: SourceFile, content: Any) -> list[ImageAnnotation]:
        if is_labelme(content):
            self.formats.add("labelme")
            return [parse_labelme(file, content)]
        if is_coco(content):
            self.formats.add("COCO")
            if not (annotations := parse_coco(file, content)):
                self.listing.ignored["a COCO file with no annotations"].append(file.name)
            return annotations
        if is_label_studio(content):
            self.listing.parsed_files.add(file.name)
            self.formats.add("Label Studio")
            task_images, annotations = parse_label_studio(file, content)
            self._task_images |= task_images
            without_brushes = [x for x in annotations if BRUSH_CATEGORY not in x.boxes or x.error]
            if len(without_brushes) < len(annotations) and not any(map(is_brush_file, self.files)):
                self.listing.notes.append(f"{file.name} has brush strokes. For their masks, add the PNG export.")
            return without_brushes
        return []

    def _read_yolo_files(self, candidates: Sequence[tuple[SourceFile, int, bool]]) -> None:
        """Each candidate is a text file, the index of its entry, and whether it is in a label directory."""
        if not any(is_in_label_directory or is_yolo_file(file) for file, _, is_in_label_directory in candidates):
            return
        self.formats.add("YOLO")
        class_file, class_names = read_yolo_class_names(self.files)
        if class_file:
            self.listing.parsed_files.add(class_file.name)
        for file, entry_index, _ in candidates:
            self.listing.parsed_files.add(file.name)
            self._assign_annotation(read_yolo(file, class_names), [entry_index])

    def _read_brush_files(self, files: Sequence[SourceFile]) -> None:
        annotations = group_brush_files(files, self._task_images)
        matches = self._match_annotations(annotations)
        if annotations and not self._task_images and not any(matches):
            raise DermprepError(
                f"Label Studio's masks, such as {files[0].name}, do not name their images. "
                "Export the project as JSON too, and put that file beside them."
            )
        for annotation, indices in zip(annotations, matches, strict=True):
            self._assign_annotation(annotation, indices)

    def _match_annotations(self, annotations: Sequence[ImageAnnotation]) -> list[list[int]]:
        name_matches = self._lookup.match_names([annotation.image_name for annotation in annotations])
        return list(map(self._refine_matches, annotations, name_matches, strict=True))

    def _refine_matches(self, annotation: ImageAnnotation, name_matches: list[int]) -> list[int]:
        """Prefer the image at the path relative to the annotation file, then those in its split, then the nearest."""
        entries = self.listing.entries
        path = posixpath.normpath(
            posixpath.join(posixpath.dirname(annotation.file.name), annotation.image_name.replace("\\", "/"))
        )
        indices = [i for i in self._lookup.match_name(path) if entries[i].image.name == path]
        indices = indices or name_matches or self._lookup.match_name(_UPLOAD_PREFIX.sub("", annotation.image_name))
        if split := _parse_file_split(annotation.file):
            indices = [i for i in indices if entries[i].split in ("", split)] or (indices if len(indices) == 1 else [])
        if len(indices) > 1:
            parts = path.split("/")
            depths = {i: len(posixpath.commonprefix([entries[i].image.name.split("/"), parts])) for i in indices}
            indices = [i for i in indices if depths[i] == max(depths.values())]
        return indices

    def _assign_annotation(self, annotation: ImageAnnotation, entry_indices: Sequence[int]) -> None:
        if not entry_indices:
            self.listing.ignored["an annotation with no image"].append(annotation.name)
        elif len(entry_indices) > 1:
            names = format_truncated_list([self.listing.entries[i].image.name for i in entry_indices], 3)
            annotation.error = (
                f"{annotation.file.name}: {annotation.image_name} could be any of {names}. Write its directory too."
            )
        for index in entry_indices:
            self.annotations[index].append(annotation)


def attach_annotations(listing: Listing, collector: AnnotationCollector, class_map: ClassMap, unannotated: str) -> None:
    """Give each entry the masks, label and split of its annotations under `class_map`."""
    all_annotations = _flatten_annotations(collector.annotations)
    has_only_boxes = any(x.boxes for x in all_annotations) and not any(x.shapes or x.layers for x in all_annotations)
    ids_by_message = defaultdict(list)
    for index, entry in enumerate(listing.entries):
        annotations = collector.annotations.get(index, [])
        if error := next((annotation.error for annotation in annotations if annotation.error), ""):
            entry.mask_error = error
            entry.masks = ()
        elif annotations:
            for annotation in annotations:
                if not has_only_boxes and (annotation.is_annotated or unannotated == "empty"):
                    entry.masks += _create_masks(annotation, class_map)
            if not entry.masks:
                has_boxes = any(annotation.boxes for annotation in annotations)
                ids_by_message[_ONLY_BOXES_MESSAGE if has_boxes else _NO_SHAPES_MESSAGE].append(entry.id)
            if class_map.classes_are_labels:
                entry.label = _get_label(annotations, class_map) or entry.label
        elif collector.errors and not entry.masks:
            entry.mask_error = collector.errors[0]
    listing.notes += collector.errors
    listing.notes += [
        f"{len(ids)} images {message.format(format_truncated_list(ids, 3))}" for message, ids in ids_by_message.items()
    ]
    _assign_splits(listing.entries, collector.annotations)


def _flatten_annotations(annotations: Mapping[int, list[ImageAnnotation]]) -> list[ImageAnnotation]:
    return [annotation for values in annotations.values() for annotation in values]


def _create_masks(annotation: ImageAnnotation, class_map: ClassMap) -> tuple[SourceFile, ...]:
    """Return no mask if a selected class has only a box, and an empty mask if the image has no such class."""
    class_indices = class_map.class_indices
    if layers := [(category, file) for category, file in annotation.layers if category.key in class_indices]:
        encoding = ClassEncoding(lesion_values=ALL_CLASSES, layer_group=annotation.name)
        return tuple(
            file.attach_encoding(replace(encoding, layer_class_index=class_indices[x.key])) for x, file in layers
        )
    ordered_classes = (*class_indices, *(class_map.background if annotation.has_draw_order else ()))
    if annotation.prediction_digest:
        ordered_classes += tuple(class_map.other)  # `predict` relies on later polygons to cut the holes of earlier ones
    shapes = [(category, shape) for category, shape in annotation.shapes if category.key in ordered_classes]
    ordered_count = len(shapes)
    shapes += [(category, shape) for category, shape in annotation.shapes if category.key in class_map.ignore]
    shape_classes = [class_indices.get(category.key) for category, _ in shapes]
    if any(class_indices[box.key] not in shape_classes for box in annotation.boxes if box.key in class_indices):
        return ()
    mask = Annotation(
        shapes=tuple(shape for _, shape in shapes),
        erased_indices=tuple(index for index, class_index in enumerate(shape_classes) if class_index is None),
        ignored_indices=tuple(range(ordered_count, len(shapes))),
        class_indices=tuple(class_index or 0 for class_index in shape_classes) if any(shape_classes) else (),
        height=annotation.height,
        width=annotation.width,
        is_exif_transposed=annotation.is_exif_transposed,
        prediction_digest=annotation.prediction_digest,
    )
    return (SourceFile.from_annotation(annotation.name, mask),)


def _get_label(annotations: Sequence[ImageAnnotation], class_map: ClassMap) -> str:
    """Return the name of the image's lesion class, if it has exactly one."""
    names = {x.key: x.name for annotation in annotations for x in annotation.categories if x.key in class_map.lesion}
    return names.popitem()[1].strip() if len(names) == 1 else ""


def _assign_splits(entries: Sequence[Entry], annotations: Mapping[int, list[ImageAnnotation]]) -> None:
    """One JSON file for each split gives the splits of images that share a directory."""
    splits = {file: _parse_file_split(file) for file in {x.file for x in _flatten_annotations(annotations)}}
    if len(set(splits.values()) - {""}) < 2:
        return
    for index, entry_annotations in annotations.items():
        entry = entries[index]
        entry_splits = {splits[annotation.file] for annotation in entry_annotations} - {""}
        if len(entry_splits) > 1 and not entry.split:
            names = format_truncated_list([annotation.file.name for annotation in entry_annotations])
            entry.table_error = f"it is in {names}. Keep it in one split."
        elif entry_splits:
            entry.split = entry.split or entry_splits.pop()


def _parse_file_split(file: SourceFile) -> str:
    """Return the split in a path such as ``instances_val2017.json`` or ``valid/_annotations.coco.json``, or ""."""
    splits = [SPLIT_ALIASES[word] for word in tokenize_name(file.name) if word in SPLIT_ALIASES]
    return splits[-1] if splits else ""
