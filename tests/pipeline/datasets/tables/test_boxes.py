import numpy as np
import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets.tables.boxes import clip_boxes, get_coordinates, read_box_rows
from dermprep.pipeline.image_batch import list_images
from tests.helpers import encode_with_orientation, write_file, write_pair

HEADER = "id,x_min,y_min,x_max,y_max\n"


@pytest.fixture(autouse=True)
def write_images(isolate_working_directory):
    """All are 64 pixels wide and 48 high."""
    for name in ("a", "007", "NA", "=b", "left/c", "right/c"):
        write_pair(f"images/{name}.jpg", None, 0)
    write_file("images/rotated.jpg", encode_with_orientation(np.zeros((48, 64, 3), np.uint8), 6, "JPEG"))


def read_boxes(text):
    entries, _ = list_images("images")
    rows = read_box_rows(write_file("boxes.csv", text), entries)
    return {x.id: list(map(get_coordinates, clip_boxes(x, rows[x.id]))) for x in entries if x.id in rows}


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,10,5,30,20",
        HEADER + "A.JPG,9.8,5.2,30.0,2e1\n007,,,,",
        HEADER + "a,10,5,30,20\na,10,5,30,20",
        "Boxes\nimage;X min (px);Y min (px);X max (px);Y max (px)\na;9,8;5;30;20",
        "filename,width,height,class,xmin,xmax,ymin,ymax\ndata/a.jpg,64,48,mole,10,30,5,20",
        "id,image_id,bbox_x1,bbox_y1,bbox_x2,bbox_y2\n7,a,10,5,30,20",
    ],
)
def test_table_variants_give_same_box(text):
    assert read_boxes(text) == {"a": [(10, 5, 30, 20)]}


@pytest.mark.parametrize(("name", "image_id"), [("7", "007"), ("NA", "NA"), ("'=b", "=b"), ("left/c.jpg", "left/c")])
def test_name_matches_image(name, image_id):
    assert list(read_boxes(f"{HEADER}{name},10,5,30,20")) == [image_id]


def test_image_has_box_of_each_row():
    assert read_boxes(HEADER + "a,10,5,30,20\na,40,30,50,40") == {"a": [(10, 5, 30, 20), (40, 30, 50, 40)]}


@pytest.mark.parametrize("image_id", ["a", "rotated"])
def test_box_slightly_over_edge_is_clipped_to_exif_transposed_image(image_id):
    assert read_boxes(f"{HEADER}{image_id},-2,-1,66,49") == {image_id: [(0, 0, 64, 48)]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("z,10,5,30,20", r"not found: z \(boxes.csv, line 2\)"),
        (",10,5,30,20", "not found: no id"),
        ("c,10,5,30,20", "could be any of left/c, right/c"),
        ("a,30,5,10,20", "line 2: the box 30 5 10 20 is inverted"),
        ("a,0,0,0,0", "is empty"),
        ("a,0.1,0.2,0.9,1", "normalized"),
        ("a,10,5,90,20", "not inside a, which is 64x48"),
        ("a,65,5,68,20", "not inside a"),
        ("a,10,5,,20", "x_max is blank"),
        ("a,10,5,inf,20", "x_max is 'inf'"),
        ('a,10,5,"1,030",20', "ambiguous"),
        ("a,10,5,5,30,20", "more cells"),
    ],
)
def test_invalid_row_is_refused(row, message):
    with pytest.raises(DermprepError, match=message):
        read_boxes(HEADER + row)


def test_table_of_sizes_is_refused():
    with pytest.raises(DermprepError, match="must have the columns id, x_min, y_min, x_max, y_max"):
        read_boxes("id,x,y,w,h\na,10,5,20,15")


def test_box_that_was_drawn_on_another_image_is_refused():
    with pytest.raises(DermprepError, match=r"drawn on another file than a\.jpg"):
        read_boxes(f"image_digest,{HEADER}xxh3:0123456789abcdef,a,10,5,30,20")
