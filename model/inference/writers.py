"""The files that `predict` writes for an image: a PNG mask, LabelMe or COCO polygons, and an overlay."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dermprep.model.inference.prediction import Prediction
from dermprep.pipeline.datasets.annotations.formats import create_coco_document
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import DecodedImage, encode_png
from dermprep.pipeline.images.resize import fit_size
from dermprep.pipeline.masks.class_files import CLASS_LIST_NAME, encode_class_list, get_attribute_suffixes
from dermprep.pipeline.masks.rasterize import rasterize_annotation, trace_polygons
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import PREDICTION_TAG, Annotation, MaskClasses, Shape, ShapeType
from dermprep.pipeline.plotting import draw_class_contours
from dermprep.pipeline.predicted_masks import register_classes, write_label_png, write_mask_png
from dermprep.pipeline.provenance.outputs import OutputDirectory
from dermprep.pipeline.provenance.records import ProvenanceRecord
from dermprep.pipeline.source_files import SourceFile

MAX_OVERLAY_SIZE_PIXELS = 1024
COCO_FILE_NAME = "annotations.json"

type _CocoItem = tuple[dict[str, Any], list[dict[str, Any]]]  # an image and its annotations


class WrittenMask(NamedTuple):
    """A mask as a build reads it from the written files, and the digests by which a review identifies it."""

    segmentation: Segmentation
    digests: list[str]


def encode_overlay(file: SourceFile, prediction: Prediction) -> bytes:
    """Return a PNG of the image in `file` with the contours of `prediction`."""
    image = DecodedImage(file.read_bytes(), file.name, MAX_OVERLAY_SIZE_PIXELS)
    height, width = fit_size(image.height, image.width, min(max(image.height, image.width), MAX_OVERLAY_SIZE_PIXELS))
    masks = [mask.to_array() for mask in prediction.compute_segmentation(height, width).masks]
    return encode_png(draw_class_contours(image.to_resized_array(height, width), masks), {})


class MaskFormat:
    """Writes the masks of `classes` into `directory`. `write_mask` is thread-safe."""

    name: str
    shared_names: tuple[str, ...] = ()  # the files that describe all images

    def __init__(self, directory: OutputDirectory, classes: MaskClasses) -> None:
        self.directory = directory
        self.classes = classes

    def get_output_names(self, entry: Entry) -> list[str]:
        """Return the names of the files that `write_mask` creates or replaces for `entry`."""
        raise NotImplementedError

    def write_mask(self, entry: Entry, segmentation: Segmentation, record: ProvenanceRecord) -> WrittenMask:
        """Write the `segmentation` of `entry`. `record` has its model and input, and no file name yet."""
        raise NotImplementedError

    def write_shared_files(self) -> None:
        """Write the files in `shared_names`, keeping the images of earlier calls."""

    def find_record(self, entry: Entry) -> ProvenanceRecord | None:
        """Return the record of the existing mask, edited or not, that has the id of `entry`."""
        raise NotImplementedError

    def _find_file_record(self, name: str) -> ProvenanceRecord | None:
        if not os.path.isfile(self.directory.path / name):
            return None
        records = self.directory.history.get(name)
        return records[-1] if records else self.directory.verify_file(name)


class PngFormat(MaskFormat):
    """Writes ``<id>_segmentation.png``, or for overlapping classes ``<id>_attribute_<class>.png``."""

    name = "png"

    def __init__(self, directory: OutputDirectory, classes: MaskClasses) -> None:
        super().__init__(directory, classes)
        self.writes_label_maps = len(classes.names) > 1 and not classes.overlap
        self.shared_names = (CLASS_LIST_NAME,) if self.writes_label_maps else ()
        self.suffixes = get_attribute_suffixes(classes.names) if classes.overlap else ["_segmentation"]

    def get_output_names(self, entry: Entry) -> list[str]:
        return [f"{entry.id}{suffix}.png" for suffix in self.suffixes]

    def write_mask(self, entry: Entry, segmentation: Segmentation, record: ProvenanceRecord) -> WrittenMask:
        names = self.get_output_names(entry)
        if self.writes_label_maps:
            digests = write_label_png(self.directory, replace(record, name=names[0]), segmentation)
        else:
            pairs = zip(names, segmentation.masks, strict=True)
            digests = [write_mask_png(self.directory, replace(record, name=name), mask) for name, mask in pairs]
        return WrittenMask(segmentation, digests)

    def find_record(self, entry: Entry) -> ProvenanceRecord | None:
        return next(filter(None, map(self._find_file_record, self.get_output_names(entry))), None)

    def write_shared_files(self) -> None:
        for name in self.shared_names:
            self.directory.write_file(self.directory.create_record(name), encode_class_list(self.classes.names))


class _PolygonFormat(MaskFormat):
    """Writes polygons. An annotation tool needs the images, so those outside the output directory are copied in."""

    shape_type: ShapeType

    def get_image_name(self, entry: Entry) -> str:
        """Return the path of the image, or of its copy, in the output directory."""
        if self._is_in_output_directory(entry):
            return Path(os.path.relpath(entry.image.location, self.directory.path)).as_posix()
        return entry.id + Path(entry.image.name).suffix

    def get_output_names(self, entry: Entry) -> list[str]:
        return [self.get_image_name(entry)] if self._is_copy_required(entry) else []

    def _is_in_output_directory(self, entry: Entry) -> bool:
        location = Path(entry.image.location)
        return not entry.image.member and location.is_relative_to(os.path.abspath(self.directory.path))

    def _is_copy_required(self, entry: Entry) -> bool:
        if self._is_in_output_directory(entry):
            return False
        with suppress(InvalidImageError, OSError):
            return (self.directory.path / self.get_image_name(entry)).read_bytes() != entry.image.read_bytes()
        return True

    def _copy_image(self, entry: Entry, record: ProvenanceRecord) -> None:
        if self._is_copy_required(entry):
            self.directory.write_file(
                replace(record, name=self.get_image_name(entry), model_id=""), entry.image.read_bytes()
            )

    def _trace_polygons(
        self, segmentation: Segmentation, record: ProvenanceRecord
    ) -> tuple[list[tuple[int, np.ndarray]], ProvenanceRecord, WrittenMask]:
        """Return each polygon with its class index, and the record and the mask that a build draws from them.

        Polygons have no holes, so with several classes the largest come first, and those inside are drawn over them.
        """
        through_centers = self.shape_type == "polygon"
        masks = segmentation.masks
        items = [(i, polygon) for i, mask in enumerate(masks) for polygon in trace_polygons(mask, through_centers)]
        if len(masks) > 1:
            items.sort(key=lambda item: -_compute_polygon_area(item[1]))
        record = replace(record, is_polygon=True)

        def draw_polygons(polygons: list[tuple[int, np.ndarray]]) -> Segmentation:
            shapes = [Shape(self.shape_type, polygon.ravel().tolist()) for _, polygon in polygons]
            annotation = Annotation(shapes=shapes, class_indices=tuple(index for index, _ in polygons))
            drawn = rasterize_annotation(annotation, record.image_id, *segmentation.shape)
            empty = RunLengthMask.create_empty(*segmentation.shape)
            return Segmentation.from_masks([(drawn.class_masks or {}).get(i, empty) for i in range(len(masks))])

        if len(masks) > 1:  # a build that selects one class may draw its polygons alone
            alone = [draw_polygons([x for x in items if x[0] == index]).foreground for index in range(len(masks))]
            register_classes(record, Segmentation.from_masks(alone), len(masks))
        rasterized = draw_polygons(items)
        record = register_classes(record, rasterized, len(masks))
        return items, record, WrittenMask(rasterized, [record.mask_digest])


class LabelmeFormat(_PolygonFormat):
    """Writes a LabelMe file ``<name>.json`` beside each image."""

    name = "labelme"
    shape_type = "polygon"

    def get_output_names(self, entry: Entry) -> list[str]:
        return [*super().get_output_names(entry), self._get_json_name(entry)]

    def _get_json_name(self, entry: Entry) -> str:
        return Path(self.get_image_name(entry)).with_suffix(".json").as_posix()

    def write_mask(self, entry: Entry, segmentation: Segmentation, record: ProvenanceRecord) -> WrittenMask:
        self._copy_image(entry, record)
        polygons, record, written_mask = self._trace_polygons(segmentation, record)
        height, width = segmentation.shape
        shapes = [
            {
                "label": self.classes.names[index],
                "points": polygon.tolist(),
                "group_id": None,
                "shape_type": "polygon",
                "flags": {},
            }
            for index, polygon in polygons
        ]
        content: dict[str, Any] = {
            "version": "5.0.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": Path(self.get_image_name(entry)).name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
            PREDICTION_TAG: record.mask_digest,
        }
        self.directory.write_file(replace(record, name=self._get_json_name(entry)), json.dumps(content).encode())
        return written_mask

    def find_record(self, entry: Entry) -> ProvenanceRecord | None:
        return self._find_file_record(self._get_json_name(entry))


class CocoFormat(_PolygonFormat):
    """Writes one COCO file ``annotations.json`` for all images."""

    name = "coco"
    shape_type = "coco polygon"
    shared_names = (COCO_FILE_NAME,)

    def __init__(self, directory: OutputDirectory, classes: MaskClasses) -> None:
        super().__init__(directory, classes)
        self.items: dict[str, _CocoItem] = {}  # by file name

    def write_mask(self, entry: Entry, segmentation: Segmentation, record: ProvenanceRecord) -> WrittenMask:
        self._copy_image(entry, record)
        polygons, record, written_mask = self._trace_polygons(segmentation, record)
        height, width = segmentation.shape
        self.directory.append_record(record)
        name = self.get_image_name(entry)
        image = {"file_name": name, "height": height, "width": width, PREDICTION_TAG: record.mask_digest}
        self.items[name] = image, [_create_coco_annotation(index, polygon) for index, polygon in polygons]
        return written_mask

    def find_record(self, entry: Entry) -> ProvenanceRecord | None:
        record = self._records_by_id.get(entry.id)
        return record if record and self.get_image_name(entry) in self._existing_names else None

    @cached_property
    def _records_by_id(self) -> dict[str, ProvenanceRecord]:
        return {record.image_id: record for record in self.directory.history.get("", ())}

    @cached_property
    def _existing_names(self) -> set[str]:
        """The file names of the images in the existing file, which an annotation tool may have rewritten."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            content = json.loads((self.directory.path / COCO_FILE_NAME).read_bytes())
            return {image["file_name"] for image in content["images"]}
        return set()

    def write_shared_files(self) -> None:
        if not self.items:
            return
        items = self._read_existing_items() | self.items
        images = []
        annotations: list[dict[str, Any]] = []
        for image_id, name in enumerate(sorted(items), start=1):
            image, image_annotations = items[name]
            images.append(image | {"id": image_id})
            for annotation in image_annotations:
                annotations.append(annotation | {"id": len(annotations) + 1, "image_id": image_id})
        content = json.dumps(create_coco_document(images, annotations, self.classes.names)).encode()
        self.directory.write_file(self.directory.create_record(COCO_FILE_NAME), content)

    def _read_existing_items(self) -> dict[str, _CocoItem]:
        """Return the images of earlier calls, by file name."""
        content = json.loads(self.directory.read_unmodified(COCO_FILE_NAME) or '{"images": [], "annotations": []}')
        items: dict[int, _CocoItem] = {image["id"]: (image, []) for image in content["images"]}
        for annotation in content["annotations"]:
            items[annotation["image_id"]][1].append(annotation)
        return {item[0]["file_name"]: item for item in items.values()}


def _compute_polygon_area(polygon: np.ndarray) -> float:
    """Apply the shoelace formula to (N, 2) vertices."""
    x, y = polygon.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _create_coco_annotation(class_index: int, polygon: np.ndarray) -> dict[str, Any]:
    return {
        "category_id": class_index + 1,
        "segmentation": [polygon.ravel().tolist()],
        "area": _compute_polygon_area(polygon),
        "bbox": [*polygon.min(axis=0).tolist(), *np.ptp(polygon, axis=0).tolist()],
        "iscrowd": 0,
    }


MASK_FORMATS: dict[str, type[MaskFormat]] = {x.name: x for x in (PngFormat, LabelmeFormat, CocoFormat)}


def find_mask_records(
    directory: OutputDirectory, classes: MaskClasses, entries: Sequence[Entry]
) -> dict[str, dict[str, ProvenanceRecord]]:
    """Return the records of the existing masks of `entries` from the model of `directory`, by id and format name."""
    formats = [create_format(directory, classes) for create_format in MASK_FORMATS.values()]
    return {
        entry.id: {
            mask_format.name: record
            for mask_format in formats
            if (record := mask_format.find_record(entry)) and record.model_id == directory.model_id
        }
        for entry in entries
    }
