"""Writers of annotation files, and reference rasterizers."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file

HEIGHT, WIDTH = 48, 64
LEFT = [[4.5, 6], [28, 8.25], [26, 40], [6, 36]]
RIGHT = [[40, 10], [60, 12], [50, 30]]
SQUARE = [[20, 15], [45, 15], [45, 35], [20, 35]]
HOLE = [[28, 22], [38, 22], [38, 28], [28, 28]]
IN_SQUARE, IN_HOLE = (17, 22), (25, 32)  # (row, column)


def write_image(path, seed=0):
    write_file(path, generate_lesion(seed, HEIGHT, WIDTH)[0])


def flatten_points(points):
    return np.ravel(points).tolist()


def draw_with_pillow(*polygons):
    canvas = Image.new("1", (WIDTH, HEIGHT))
    for points in polygons:
        ImageDraw.Draw(canvas).polygon(list(map(tuple, points)), fill=1, outline=1)
    return np.asarray(canvas)


def draw_with_pycocotools(*polygons):
    return coco.decode(coco.merge(coco.frPyObjects(list(map(flatten_points, polygons)), HEIGHT, WIDTH))) > 0


def write_labelme(name, *shapes, encoding="utf-8", **fields):
    """Write an image and its JSON file. Each shape is a label, a shape type, points, and optionally a mask."""
    write_image(f"data/{name}.jpg")
    shapes = [dict(zip(("label", "shape_type", "points", "mask"), shape, strict=False)) for shape in shapes]
    content = {"shapes": shapes, "imagePath": "renamed.jpg", "imageHeight": HEIGHT, "imageWidth": WIDTH, **fields}
    write_file(f"data/{name}.json", json.dumps(content).encode(encoding))


def create_polygon(points, category="lesion"):
    """Return an annotation for `write_coco`."""
    return category, [flatten_points(points)]


def write_coco(annotations_by_image, path="data/a.json", directory="data", path_template="{}.jpg", indent=None):
    """Write images and their COCO file. Each annotation is a category name and a segmentation."""
    names = ["unused", *sorted({name for annotations in annotations_by_image.values() for name, _ in annotations})]
    images, records = [], []
    for image_id, (stem, annotations) in enumerate(annotations_by_image.items()):
        if not Path(directory, f"{stem}.jpg").exists():
            write_image(f"{directory}/{stem}.jpg", len(list(Path("data").rglob("*.jpg"))))
        images.append({"id": image_id, "file_name": path_template.format(stem), "height": HEIGHT, "width": WIDTH})
        for name, segmentation in annotations:
            record = {"image_id": image_id, "category_id": names.index(name), "segmentation": segmentation}
            records.append({"id": len(records) + 100, "bbox": [0, 0, 9, 9], **record})
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    write_file(path, json.dumps({"images": images, "annotations": records, "categories": categories}, indent=indent))
