"""Parsers for COCO, labelme, Label Studio and YOLO annotations, and for the class lists of other tools."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import unquote

from dermprep.pipeline.csv_io import decode_text
from dermprep.pipeline.datasets.directories import BRUSH_FILE
from dermprep.pipeline.datasets.tables.columns import resolve_columns
from dermprep.pipeline.datasets.tables.parsing import load_tables
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.masks.spec import BACKGROUND_NAMES, IGNORE_NAMES, PREDICTION_TAG, Shape, ShapeType
from dermprep.pipeline.source_files import SourceFile

MAX_POINT_COUNT = 100_000  # in one polygon
MAX_YOLO_BYTES = 64 << 20
COCO_CHECKED_KEY = (
    "checked"  # the key that marks a COCO image as reviewed, so that having no annotation means no lesion
)

_LABELME_OPEN_SHAPES = ("point", "points", "line", "linestrip")
_LABELME_CHECKED_FLAGS = ("checked", "verified")
_YOLO_NAMES_FILE = re.compile(r"(^|/)(classes\.txt|obj\.names)$")

ClassValues = Iterator[tuple[str, str]]  # a class name, and an index or a color as #rrggbb


class Category(NamedTuple):
    """An annotation class. `id` is empty if the format has none."""

    name: str
    id: str = ""

    @property
    def key(self) -> str:
        """The name as it appears in a `ClassMap`."""
        return self.name.strip().casefold()


BRUSH_CATEGORY = Category("brush strokes")


@dataclass(kw_only=True)
class ImageAnnotation:
    """What one annotation file contains for one image, before the class map is applied.

    Attributes
    ----------
    image_name
        The image, as the file names it.
    name
        Identifies it in messages, and for the `annotator` option.
    is_exif_transposed, prediction_digest
        As in `Annotation`.
    layers
        Mask images, each of one category.
    boxes
        The categories of the boxes, points, lines and tags, none of which gives a mask.
    is_checked
        Whether the format records that a person reviewed this image.
    has_draw_order
        Whether a later shape covers an earlier one.
    """

    file: SourceFile
    image_name: str
    name: str
    height: int = 0
    width: int = 0
    is_exif_transposed: bool = False
    prediction_digest: str = ""
    shapes: list[tuple[Category, Shape]] = field(default_factory=list)
    layers: list[tuple[Category, SourceFile]] = field(default_factory=list)
    boxes: list[Category] = field(default_factory=list)
    is_checked: bool = False
    has_draw_order: bool = False
    error: str = ""

    @property
    def is_annotated(self) -> bool:
        """Tools also list images that nobody has opened, so the absence of shapes does not mean no lesion."""
        return bool(self.shapes or self.layers or self.is_checked or self.prediction_digest)

    @property
    def categories(self) -> list[Category]:
        return [*(category for category, _ in (*self.shapes, *self.layers)), *self.boxes]

    @contextmanager
    def record_errors(self, location: str) -> Iterator[None]:
        """Store a parsing error at `location` in `error`, so that it fails only this image."""
        try:
            yield
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            self.error = self.error or f"{self.file.name}, {location}: {reason}. Correct it."

    def set_size(self, height: Any, width: Any) -> None:
        self.height = int(height or 0)
        self.width = int(width or 0)
        if min(self.height, self.width) < 0:
            raise ValueError(f"its size is {width}x{height}")

    def add_shape(
        self,
        category: Category,
        shape_type: ShapeType,
        coordinates: Sequence[Any],
        min_point_count: int = 3,
        data: str = "",
    ) -> None:
        """Validate the `coordinates` x, y, x, y, ..., and add their shape."""
        if len(coordinates) > 2 * MAX_POINT_COUNT:
            raise ValueError(f"it has {len(coordinates) // 2:,} points, over the limit of {MAX_POINT_COUNT:,}")
        values = tuple(map(float, coordinates))
        if len(values) % 2 or len(values) < 2 * min_point_count:
            raise ValueError(f"it has {len(values)} coordinates, and needs {min_point_count} or more pairs")
        if not math.isfinite(sum(values)):
            raise ValueError("a coordinate is not a number")
        extent = 1 if shape_type == "relative polygon" else max(self.height, self.width) or 30_000
        if min(values) < -extent or max(values) > 2 * extent:
            raise ValueError(f"the coordinate {max(values, key=abs):g} lies far outside the image")
        self.shapes.append((category, Shape(shape_type, values, data)))


# COCO: one JSON file for many images, with polygons or RLE masks.


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "annotations"))


def parse_coco(file: SourceFile, content: dict[str, Any]) -> list[ImageAnnotation]:
    """Return an annotation for each image, or none if the file only lists the images of a test set.

    A record with an unknown ``image_id`` could belong to any image that has no record, so those images fail.
    """
    category_names = {str(category["id"]): str(category["name"]) for category in content.get("categories") or ()}
    by_image_id: dict[str, ImageAnnotation] = {}
    annotations = []
    for image in content["images"]:
        annotation = ImageAnnotation(
            file=file,
            image_name=str(image["file_name"]),
            name=f"{file.name} ({image['file_name']})",
            is_checked=image.get(COCO_CHECKED_KEY) is True,
            prediction_digest=str(image.get(PREDICTION_TAG, "")),
        )
        with annotation.record_errors(f"image {image['id']}"):
            annotation.set_size(image.get("height"), image.get("width"))
        first = by_image_id.setdefault(str(image["id"]), annotation)
        if first is not annotation:
            first.error = annotation.error = f"{file.name}: two images have the id {image['id']}. Renumber one."
        annotations.append(annotation)
    unmatched = []
    for record in content["annotations"]:
        location = f"annotation {record.get('id')}"
        if target := by_image_id.get(str(record.get("image_id"))):
            with target.record_errors(location):
                category_id = str(record.get("category_id", ""))
                category = Category(category_names.get(category_id, category_id), category_id)
                _add_coco_segmentation(target, category, record.get("segmentation"))
        else:
            unmatched.append(location)
    for annotation in annotations if unmatched else ():
        if not (annotation.shapes or annotation.boxes or annotation.error):
            annotation.error = (
                f"{file.name}, {unmatched[0]}: its image_id is unknown, and this image has no annotation."
            )
    if not content["annotations"] and not any(annotation.is_annotated for annotation in annotations):
        return []
    return annotations + [ImageAnnotation(file=file, image_name="", name=f"{file.name} ({x})") for x in unmatched]


def create_coco_document(
    images: list[dict[str, Any]], annotations: list[dict[str, Any]], class_names: Sequence[str]
) -> dict[str, Any]:
    """Return the content of a COCO file, in which `class_names` have the category ids from 1."""
    categories = [{"id": number, "name": name, "supercategory": "lesion"} for number, name in enumerate(class_names, 1)]
    return {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}


def _add_coco_segmentation(annotation: ImageAnnotation, category: Category, segmentation: Any) -> None:
    if not segmentation or segmentation == [[]]:
        annotation.boxes.append(category)
    elif isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if (annotation.height or height, annotation.width or width) != (height, width):
            raise ValueError(
                f"its RLE is for {width}x{height}, and its image is {annotation.width}x{annotation.height}"
            )
        annotation.set_size(height, width)
        annotation.shapes.append((category, _parse_coco_rle(segmentation["counts"], height * width)))
    else:
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # Contour tracing leaves degenerate parts of one or two points, which cover no pixels.
        for polygon in [part for part in polygons if len(part) > 4] or polygons:
            annotation.add_shape(category, "coco polygon", polygon)


def _parse_coco_rle(counts: Any, pixel_count: int) -> Shape:
    if isinstance(counts, str):
        return Shape("coco runs", (), counts)
    if min(counts) < 0 or sum(counts) != pixel_count:
        raise ValueError(f"its RLE covers {sum(counts)} pixels, and its image has {pixel_count}")
    return Shape("coco runs", tuple(map(float, counts)))


# labelme: one JSON file for each image.


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def parse_labelme(file: SourceFile, content: dict[str, Any]) -> ImageAnnotation:
    annotation = ImageAnnotation(
        file=file,
        image_name=str(content.get("imagePath") or ""),
        name=file.name,
        is_exif_transposed=True,
        has_draw_order=True,
        prediction_digest=str(content.get(PREDICTION_TAG, "")),
    )
    with annotation.record_errors("at its top level"):
        annotation.set_size(content.get("imageHeight"), content.get("imageWidth"))
        flags = dict(content.get("flags") or {})
        annotation.is_checked = any((flags | content).get(name) is True for name in _LABELME_CHECKED_FLAGS)
        if flags.keys() - _LABELME_CHECKED_FLAGS and not content["shapes"] and not annotation.is_checked:
            annotation.boxes.append(Category("image flags"))  # a classification project
        for number, shape in enumerate(content["shapes"], start=1):
            with annotation.record_errors(f"shape {number}"):
                _add_labelme_shape(annotation, shape)
    _separate_boxes(annotation)
    return annotation


def _add_labelme_shape(annotation: ImageAnnotation, shape: dict[str, Any]) -> None:
    category = Category(str(shape["label"]))
    shape_type = shape.get("shape_type") or "polygon"
    coordinates = [value for x, y in shape["points"] for value in (x, y)]
    if shape_type in _LABELME_OPEN_SHAPES:
        annotation.boxes.append(category)
    elif shape_type in ("polygon", "oriented_rectangle"):
        annotation.add_shape(category, "polygon", coordinates)
    elif shape_type == "circle":
        annotation.add_shape(category, "circle", coordinates, min_point_count=2)
    elif shape_type == "rectangle":
        annotation.add_shape(category, "rectangle", coordinates, min_point_count=2)
    elif shape_type == "mask":
        annotation.add_shape(category, "patch", coordinates, min_point_count=2, data=str(shape["mask"]))
    else:
        raise ValueError(f"its shape_type {shape_type!r} is unknown")


def _separate_boxes(annotation: ImageAnnotation) -> None:
    """Move the rectangles that are bounding boxes from `shapes` to `boxes`.

    A rectangle is part of the mask only beside a contour of the same class that it does not contain. One of the
    background or ignore class always is.
    """
    shapes = []
    for category, shape in annotation.shapes:
        if shape.shape_type == "rectangle" and category.key not in BACKGROUND_NAMES | IGNORE_NAMES:
            contours = [
                x for other, x in annotation.shapes if other.key == category.key and x.shape_type != "rectangle"
            ]
            if not contours or any(_has_center_inside(contour, shape) for contour in contours):
                annotation.boxes.append(category)
                continue
        shapes.append((category, shape))
    annotation.shapes = shapes


def _has_center_inside(shape: Shape, rectangle: Shape) -> bool:
    axes = [(rectangle.values[axis::2], shape.values[axis::2]) for axis in (0, 1)]
    return all(min(bounds) <= fmean(coordinates) <= max(bounds) for bounds, coordinates in axes)


# Label Studio: a PNG file for each brushed region, named by task, and a JSON export with each task's image.


def is_label_studio(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and "id" in first and ("annotations" in first or "annotation_id" in first)


def parse_label_studio(file: SourceFile, content: list[dict[str, Any]]) -> tuple[dict[str, str], list[ImageAnnotation]]:
    """Return the image name of each task id, and the annotations. A brushed one has `BRUSH_CATEGORY` in `boxes`."""
    task_images = {}
    annotations = []
    for task in content:
        fields = task.get("data", task)
        image_name = unquote(str(fields.get("image") or next(iter(fields.values())))).rpartition("?d=")[2]
        task_images[str(task["id"])] = image_name
        for record in task.get("annotations", ()):
            if not record.get("was_cancelled"):
                annotations.append(_parse_label_studio_record(file, image_name, record))
    return task_images, annotations


def group_brush_files(files: Sequence[SourceFile], task_images: Mapping[str, str]) -> list[ImageAnnotation]:
    """Return the annotations whose layers are `files`. Without `task_images`, an image must be named ``task-N``."""
    groups = defaultdict(list)
    for file in files:
        if match := BRUSH_FILE.search(file.name):
            groups[match["task"], match["annotation"]].append((Category(match["label"]), file))
    annotations = []
    for (task, _), layers in groups.items():
        first = layers[0][1]
        image_name = task_images.get(task, f"task-{task}")
        annotations.append(ImageAnnotation(file=first, image_name=image_name, name=first.name, layers=layers))
    return annotations


def _parse_label_studio_record(file: SourceFile, image_name: str, record: dict[str, Any]) -> ImageAnnotation:
    author = record.get("completed_by")
    author = author.get("email") if isinstance(author, dict) else author
    annotation = ImageAnnotation(
        file=file, image_name=image_name, name=f"{file.name} (by {author})", is_exif_transposed=True, is_checked=True
    )
    with annotation.record_errors(f"annotation {record.get('id')}"):
        for result in record.get("result", []):
            value = result.get("value", {})
            category = Category(str(value[result["type"]][0]) if value.get(result["type"]) else result["type"])
            if "points" in value:
                coordinates = [percent / 100 for point in value["points"] for percent in point]
                annotation.add_shape(category, "relative polygon", coordinates)
            else:
                annotation.boxes.append(BRUSH_CATEGORY if "rle" in value else category)
        if annotation.shapes and BRUSH_CATEGORY in annotation.boxes:
            raise ValueError("it has both polygons and brush strokes")
    return annotation


# YOLO: a text file for each image, with a class id and a polygon in 0..1 on each line.


def is_yolo_file(file: SourceFile) -> bool:
    """Return whether a text file starts like a YOLO annotation, and not like a note."""
    return file.size < MAX_YOLO_BYTES and bool(re.match(rb"\W*\d+([ \t]+-?[01](\.\d+)?){4}", file.read_bytes()))


def read_yolo(file: SourceFile, class_names: Mapping[str, str]) -> ImageAnnotation:
    annotation = ImageAnnotation(file=file, image_name="", name=file.name, is_exif_transposed=True)
    if file.size > MAX_YOLO_BYTES:
        annotation.error = f"{file.name} is over the limit of {MAX_YOLO_BYTES >> 20} MiB. Simplify its polygons."
        return annotation
    for number, line in enumerate(file.read_bytes().decode("utf-8-sig", "replace").splitlines(), start=1):
        if line.strip():
            with annotation.record_errors(f"line {number}"):
                first, *coordinates = line.split()
                class_id = str(int(float(first)))
                category = Category(class_names.get(class_id, class_id), class_id)
                if len(coordinates) == 4:
                    annotation.boxes.append(category)
                else:
                    annotation.add_shape(category, "relative polygon", coordinates)
    return annotation


def read_yolo_class_names(files: Sequence[SourceFile]) -> tuple[SourceFile | None, dict[str, str]]:
    """Return the first of `files` that lists class names, and the name of each class id."""
    for file in files:
        names: list[str] | dict[int, str] | None = None
        if _YOLO_NAMES_FILE.search(file.name):
            names = decode_text(file.read_bytes()).split("\n")
        elif file.name.endswith((".yaml", ".yml")) and file.size < MAX_YOLO_BYTES:
            names = _read_yaml_names(file)
        if names:
            items = names.items() if isinstance(names, dict) else enumerate(names)
            return file, {str(class_id): str(name).strip() for class_id, name in items}
    return None, {}


def _read_yaml_names(file: SourceFile) -> list[str] | dict[int, str] | None:
    import yaml

    try:
        content = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise DermprepError(f"{file.name} is not YAML ({' '.join(str(error).split())}). Correct it.") from error
    names = content.get("names") if isinstance(content, dict) else None
    return names if isinstance(names, list | dict) else None


# Class lists, which name the pixel values of class masks: those of nnU-Net, CVAT, labelme and Roboflow.


def read_class_files(files: Sequence[SourceFile]) -> tuple[dict[str, dict[str, list[str]]], dict[str, str]]:
    """Return the values of each case-folded class name, by each file that lists any; and each name's spelling."""
    spellings: dict[str, str] = {}
    class_files: dict[str, dict[str, list[str]]] = {}
    for file in files:
        try:
            for name, value in _CLASS_FILE_PARSERS[file.name.rpartition("/")[2]](file):
                key = Category(name).key
                class_files.setdefault(file.name, {}).setdefault(key, []).append(value)
                spellings.setdefault(key, name.strip())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DermprepError(f"{file.name} does not list the classes ({error}). Correct or remove it.") from error
    return class_files, spellings


def _parse_nnunet_labels(file: SourceFile) -> ClassValues:
    """Version 2 maps each name to an index, or to a region's indices. Version 1 maps indices to names."""
    content = json.loads(file.read_bytes())
    labels = content.get("labels") if isinstance(content, dict) else None
    for key, value in labels.items() if isinstance(labels, dict) else ():
        if key.isdigit() and isinstance(value, str):
            yield value, key
        else:
            yield from ((key, str(int(index))) for index in (value if isinstance(value, list) else [value]))


def _parse_cvat_labelmap(file: SourceFile) -> ClassValues:
    for name, *color in re.findall(
        r"^([^#:\n]+): *(\d+), *(\d+), *(\d+)", decode_text(file.read_bytes()), re.MULTILINE
    ):
        yield name, "#" + bytes(map(int, color)).hex()


def _parse_name_list(file: SourceFile) -> ClassValues:
    """Index 0 is the background, also where the list does not start with it."""
    names = [
        name.strip() for name in decode_text(file.read_bytes()).splitlines() if name.strip() not in ("", "__ignore__")
    ]
    first_index = 0 if names and "background" in names[0].casefold() else 1
    return ((name, str(index)) for index, name in enumerate(names, first_index))


def _parse_roboflow_classes(file: SourceFile) -> ClassValues:
    """A classification export has a file of the same name, which is an ordinary table."""
    (table,) = load_tables(file, {"key": "Pixel Value"})
    if resolve_columns(table.header, "Pixel Value"):
        if not resolve_columns(table.header, "Class"):
            raise ValueError("it has no column Class")
        indices, names = map(table.get_column, resolve_columns(table.header, "Pixel Value+Class"))
        yield from ((name, f"{float(index):g}") for index, name in zip(indices, names, strict=True) if name)


_CLASS_FILE_PARSERS: dict[str, Callable[[SourceFile], ClassValues]] = {
    "dataset.json": _parse_nnunet_labels,
    "labelmap.txt": _parse_cvat_labelmap,
    "class_names.txt": _parse_name_list,
    "label_names.txt": _parse_name_list,
    "_classes.csv": _parse_roboflow_classes,
}
