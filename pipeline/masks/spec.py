"""Plain data that says how to interpret a mask: annotations, class encodings and mask options. Imports no NumPy."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from dermprep.pipeline.errors import DermprepError

PREDICTION_TAG = "dermprep-prediction"  # marks the files of `predict`, to which no mask option applies

# Values of the `lesion`, `annotator` and `mask_orientation` options.
AUTO = "auto"
POLARITIES = ("dark", "bright")
ALL_CLASSES = "all"
FUSION_METHODS = MAJORITY, UNION = "majority", "union"
ORIENTATIONS = ("upright", "stored")

BACKGROUND_NAMES = frozenset({"background", "_background_", "__background__", "bg"})
IGNORE_NAMES = frozenset({"ignore", "__ignore__", "_ignore_", "ignored", "void", "unlabeled", "unlabelled"})
MAX_CLASS_COUNT = 12  # a lossless mask with more distinct values than this has soft edges
MAX_SELECTED_CLASS_COUNT = 64  # the limit with the `classes` option
BLACK_VALUES = frozenset({"0", "#000000"})
VOC_VOID_COLOR = "#e0e0c0"
IGNORE_INDEX = 255  # Pascal VOC's void border, and MMSegmentation's ignore index

# Results of inferring a mask's polarity or orientation, besides the option values. Stores record these strings.
AMBIGUOUS = "unsure"
HOLLOW = "hollow"
NO_LESION_VALUE = "no lesion value"  # the mask is not blank, and has none of the values in `lesion`

UNFILLED_CONTOUR_MESSAGE = "is a contour that is not filled in. Fill it; or, if the lesion is a ring, pass `lesion=`."
SEVERAL_CLASSES_ADVICE = "Select the lesion classes with `lesion=`, or keep them apart with `classes=`."

_DIGEST_PREFIX = b"dermprep annotation\n"

ShapeType = Literal["polygon", "circle", "rectangle", "patch", "coco polygon", "coco runs", "relative polygon"]


class Shape(Struct, frozen=True, array_like=True, gc=False):
    """One region of an annotation.

    Attributes
    ----------
    values
        Coordinates x, y, x, y, ..., or COCO's uncompressed run lengths.
    data
        A patch's base64 PNG, or COCO's compressed RLE string.
    """

    shape_type: ShapeType
    values: Sequence[float]
    data: str = ""


class Annotation(Struct, frozen=True, omit_defaults=True, gc=False):
    """The shapes that make up one image's mask.

    It holds nothing about other images, so editing one polygon in a shared file recomputes one mask.

    Attributes
    ----------
    height, width
        The size of the canvas, or 0 for that of the image.
    is_exif_transposed
        Whether the annotation tool applies the image's EXIF orientation.
    prediction_digest
        The mask digest that `predict` recorded in the file, if it wrote it.
    erased_indices
        The indices of the `shapes` that clear their pixels.
    ignored_indices
        Those of the `erased_indices` whose pixels are ignored, and not background.
    class_indices
        The index in `MaskClasses.names` of each shape. Empty if all are 0.
    """

    shapes: Sequence[Shape]
    height: int = 0
    width: int = 0
    is_exif_transposed: bool = field(default=False, name="upright")
    prediction_digest: str = field(default="", name="prediction")
    erased_indices: tuple[int, ...] = field(default=(), name="erased")
    ignored_indices: tuple[int, ...] = ()
    class_indices: tuple[int, ...] = ()


class ClassEncoding(Struct, frozen=True, omit_defaults=True, gc=False):
    """The meaning of the pixel values in a mask image.

    Attributes
    ----------
    lesion_values
        The comma-separated class indices, or ``#rrggbb`` colors, that are lesion.
    class_values
        All values that the image may contain, in the same form. Empty if the source has no class list.
    layer_group
        Images with the same non-empty value are layers of one mask.
    is_single_class
        Whether the source has one class, so that an image with soft edges can be thresholded.
    ignore_values
        The values of the ignore classes, in the form of `lesion_values`.
    selected_values
        With the `classes` option, the values of each of `MaskClasses.names`, in the form of `lesion_values`.
    layer_class_index
        The index in `MaskClasses.names` of a layer's class.
    is_partial
        Whether a class that has no layer is unknown, and not absent.
    """

    lesion_values: str = field(default="", name="lesion")
    class_values: str = field(default="", name="classes")
    layer_group: str = field(default="", name="layer_of")
    ignore_255: bool = False
    is_single_class: bool = False
    ignore_values: str = ""
    selected_values: tuple[str, ...] = ()
    layer_class_index: int = 0
    is_partial: bool = False


class MaskClasses(Struct, frozen=True):
    """The classes that a source's masks keep apart. Background is not a class.

    Attributes
    ----------
    names
        The unique class names, in the order of the class masks.
    overlap
        Whether a pixel may have several classes.
    """

    names: tuple[str, ...]
    overlap: bool = False


LESION_CLASSES = MaskClasses(("lesion",))  # those of a binary mask


class MaskOptions(NamedTuple):
    """The `lesion`, `mask_orientation` and `annotator` options, and the source's `classes`.

    None leaves the choice to inference.
    """

    lesion: str | None
    orientation: str | None
    annotator: str | None
    classes: MaskClasses | None = None


def encode_for_digest(annotation: Annotation | ClassEncoding) -> bytes:
    """Return the canonical bytes of `annotation`, which are only ever hashed.

    Stores record digests of them, so changing an encoded field name or the field order recomputes every such mask.
    """
    content = msgspec.msgpack.encode(annotation)
    return _DIGEST_PREFIX + len(content).to_bytes(8) + content


def parse_lesion_values(lesion: str | None) -> tuple[int | tuple[int, ...], ...]:
    """Return the numbers and (R, G, B) colors that `lesion` lists, or an empty tuple if it lists anything else."""
    if lesion in (None, AUTO, *POLARITIES):
        return ()
    from PIL import ImageColor

    tokens = [token.strip() for token in str(lesion).split(",")]
    try:
        values = tuple(int(token) if token.isdecimal() else ImageColor.getrgb(token)[:3] for token in tokens)
    except ValueError:
        return ()
    if len(values) == 3 and all(value in (0, 128, 255) for value in values) and len(set(values)) < 3:
        raise DermprepError(f"`lesion={lesion!r}` would be three gray levels. Write a color as '#rrggbb'.")
    return values


def has_class_names(lesion: str | None) -> bool:
    """Return whether `lesion` lists class names, and not a polarity or pixel values."""
    return lesion not in (None, AUTO, *POLARITIES) and not parse_lesion_values(lesion)
