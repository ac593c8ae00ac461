"""The files that describe all masks of an output directory: ``predictions.csv`` and ``review.html``."""

import csv
import heapq
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from PIL import Image

from dermprep.model.gallery import Card, Section, parse_gallery, render_gallery
from dermprep.model.inference.prediction import Prediction
from dermprep.model.inference.writers import WrittenMask
from dermprep.pipeline.csv_io import encode_csv, escape_csv_value
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE
from dermprep.pipeline.datasets.tables.boxes import format_box, get_coordinates
from dermprep.pipeline.datasets.tables.review import REVIEW_COLUMNS, format_digests
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.decode import DecodedImage
from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.images.resize import fit_size
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.plotting import CLASS_COLORS, describe_class_colors
from dermprep.pipeline.provenance.outputs import OutputDirectory
from dermprep.pipeline.provenance.records import ProvenanceRecord

TABLE_FILE_NAME = "predictions.csv"
GALLERY_FILE_NAME = "review.html"
COLUMN_NAMES = ("id", "confidence", "area", "area_share", "regions", "touches_border", "width", "height", "boxes")
MAX_CARD_COUNT = 10_000
MAX_TRACING_SIZE = 384  # pixels. Contours are traced on a mask's coverage, so they have subpixel precision
CONTOUR_GRID_SIZE = 4096  # a contour's coordinates are integers from 0 to this, on both axes
MIN_DECODED_FRACTION = 2 / 3  # of a preview's size. The network's copy of an image is reused if it has as many pixels


class PreviewFormat(NamedTuple):
    """How the gallery embeds an image: at most `size` pixels on its longer edge, and Pillow's options for saving."""

    size: int
    options: Mapping[str, Any]


_JPEG_OPTIONS = {"format": "JPEG", "quality": 75, "optimize": True}
_WEBP_OPTIONS = {"format": "WEBP", "quality": 70, "method": 0}  # half the bytes of JPEG, in four times the time
# By the maximum number of cards.
PREVIEW_FORMATS = {
    1000: PreviewFormat(768, _JPEG_OPTIONS),
    3000: PreviewFormat(768, _WEBP_OPTIONS),
    MAX_CARD_COUNT: PreviewFormat(384, _WEBP_OPTIONS),
}


class ReviewRow(NamedTuple):
    """The values of `COLUMN_NAMES` for one mask."""

    id: str
    confidence: float
    area: int  # in pixels, at native size
    area_fraction: float
    region_count: int
    touches_border: str
    width: int
    height: int
    boxes: str = ""


class ReviewWriter:
    """Collects the rows of one call of `predict`, and merges them with those of earlier calls into `directory`.

    Only the `MAX_CARD_COUNT` cards that the gallery shows are kept in memory.
    """

    def __init__(self, directory: OutputDirectory, class_names: Sequence[str]) -> None:
        self.directory = directory
        self.class_names = class_names
        self.rows: list[Sequence[object]] = []
        self.cards: list[tuple[float, int, Card]] = []  # a heap whose root is the most confident

    def select_listed_ids(self, image_ids: Iterable[str]) -> set[str]:
        """Return the `image_ids` that the existing table lists, unless it was edited."""
        if not self.directory.verify_file(TABLE_FILE_NAME):
            return set()
        escaped_ids = {values[0] for values in self._read_existing_rows()}
        return {image_id for image_id in image_ids if escape_csv_value(image_id) in escaped_ids}

    def choose_preview_format(self, image_ids: Iterable[str]) -> PreviewFormat:
        """Return the format for the number of cards that the gallery will have once `image_ids` are added."""
        escaped_ids = {*(values[0] for values in self._read_existing_rows()), *map(escape_csv_value, image_ids)}
        card_count = min(len(escaped_ids), MAX_CARD_COUNT)
        return next(value for max_count, value in PREVIEW_FORMATS.items() if card_count <= max_count)

    def add_row(self, row: ReviewRow, card: Card) -> None:
        self._add_values(row, row.confidence, card)

    def _add_values(self, values: Sequence[object], confidence: float, card: Card) -> None:
        self.rows.append(values)
        push = heapq.heappush if len(self.cards) < MAX_CARD_COUNT else heapq.heappushpop
        push(self.cards, (-confidence, -len(self.rows), card))

    def write_files(self, failed: Mapping[str, str]) -> None:
        """Write the table and the gallery. `failed` gives the reason for each image id that has no new mask."""
        earlier_sections = parse_gallery(self.directory.read_unmodified(GALLERY_FILE_NAME))
        earlier_cards = earlier_sections.get("Masks", [])
        written_ids = {str(row[0]) for row in self.rows}
        self._add_earlier_rows(earlier_cards, written_ids | self._find_deleted_ids(written_ids))
        if not (self.rows or earlier_cards):
            return
        failures = {card.title: card for card in earlier_sections.get("Failed", []) if card.title not in written_ids}
        failures |= {image_id: Card([], image_id, [reason]) for image_id, reason in failed.items()}
        cards = [card for *_, card in sorted(self.cards, reverse=True)]
        legend = describe_class_colors(self.class_names)
        notes = [f"{len(self.rows)} masks, the least confident first. {legend}"]
        if len(cards) < len(self.rows):
            notes.append(f"The {len(cards)} least confident are shown, and {TABLE_FILE_NAME} has them all.")
        sections = [Section("Masks", cards), Section("Failed", list(failures.values()))]
        settings = {
            "columnNames": REVIEW_COLUMNS,
            "colors": list(CLASS_COLORS.values()),
            "gridSize": CONTOUR_GRID_SIZE,
            "legend": legend,
        }
        document = render_gallery("Masks to check", notes, sections, "inference/review.html", settings)
        rows = sorted(self.rows, key=lambda row: str(row[0]))
        self.directory.write_file(self.directory.create_record(TABLE_FILE_NAME), encode_csv(COLUMN_NAMES, rows))
        self.directory.write_file(self.directory.create_record(GALLERY_FILE_NAME), document)

    def _read_existing_rows(self) -> list[list[str]]:
        """Return the rows of the existing table, with escaped ids. A table without the last column is padded."""
        text = self.directory.read_unmodified(TABLE_FILE_NAME).decode("utf-8-sig")
        rows = list(csv.reader(io.StringIO(text, newline="")))[1:]
        return [values + [""] * (len(COLUMN_NAMES) - len(values)) for values in rows]

    def _add_earlier_rows(self, cards: Sequence[Card], excluded_ids: Collection[str]) -> None:
        """Add the rows of the existing table, with their `cards` from the existing gallery."""
        escaped_ids = set(map(escape_csv_value, excluded_ids))
        cards_by_id = {escape_csv_value(card.title): card for card in cards}
        for values in self._read_existing_rows():
            escaped_id, confidence = values[0], float(values[1])
            if escaped_id not in escaped_ids:
                card = cards_by_id.get(escaped_id) or Card([], escaped_id, [f"Confidence {confidence:.2f}"])
                self._add_values(values, confidence, card)

    def _find_deleted_ids(self, written_ids: Collection[str]) -> set[str]:
        """Return the image ids, other than `written_ids`, whose recorded mask files have all been deleted."""
        latest_records = (records[-1] for name, records in self.directory.history.items() if name)
        records = [record for record in latest_records if record.mask_digest and record.image_id not in written_ids]
        existing_ids = {record.image_id for record in records if (self.directory.path / record.name).exists()}
        return {record.image_id for record in records} - existing_ids


def create_row(image_id: str, prediction: Prediction, boxes: Sequence[Box]) -> ReviewRow:
    return ReviewRow(
        id=image_id,
        confidence=round(prediction.confidence, 4),
        area=prediction.rle_mask.area,
        area_fraction=round(prediction.rle_mask.area / (prediction.height * prediction.width), 6),
        region_count=prediction.regions,
        touches_border="yes" if prediction.touches_border else "no",
        width=prediction.width,
        height=prediction.height,
        boxes="; ".join(map(format_box, boxes)),
    )


def create_card(
    row: ReviewRow, record: ProvenanceRecord, mask: WrittenMask, image: SourceImage, preview_format: PreviewFormat
) -> Card:
    """Return the card of `mask`, which was written for `image` with the provenance `record`."""
    details = [f"{row.area_fraction:.1%} of the image" if row.area else "no lesion found"]
    if row.region_count > 1:
        details.append(f"{row.region_count} regions")
    if row.touches_border == "yes":
        details.append("touches the border")
    if row.boxes:
        details.append("from a box prompt")
    buffer = io.BytesIO()
    Image.fromarray(_create_preview(image, preview_format.size)).save(buffer, **preview_format.options)
    data = {
        "key": compute_value_digest(row.id, record.input_digest, mask.digests),  # under which a decision is stored
        "id": escape_csv_value(row.id),
        "imageDigest": format_digests([record.input_digest]),
        "maskDigest": format_digests(mask.digests),
        "width": row.width,
        "height": row.height,
        "contours": list(map(trace_contours, mask.segmentation.masks)),
        "prompts": [get_coordinates(Box(*values)) for values in record.boxes],
    }
    return Card([buffer.getvalue()], row.id, [f"Confidence {row.confidence:.2f}", ", ".join(details)], data)


def trace_contours(mask: RunLengthMask) -> str:
    """Return the SVG path of the contours and holes of `mask`, in units of `CONTOUR_GRID_SIZE`."""
    if not mask.area:
        return ""
    height, width = fit_size(mask.height, mask.width, min(max(mask.height, mask.width), MAX_TRACING_SIZE))
    coverage = np.pad(mask.compute_coverage(height, width) / (mask.height * mask.width), 1)
    commands = []
    for line in contour_generator(z=coverage).lines(0.5):
        vertices = np.asarray(line)[: -1 : 2 if len(line) > 60 else 1]
        points = np.rint((vertices - 0.5) / (width, height) * CONTOUR_GRID_SIZE).astype(int)
        offsets = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
        commands.append(f"M{points[0, 0]} {points[0, 1]}l{offsets}z")
    return "".join(commands)


def _create_preview(image: SourceImage, max_size: int) -> np.ndarray:
    """Return the whole image as uint8 (h, w, 3), with at most `max_size` pixels on its longer edge."""
    decoded = image.decoded_image
    shape = fit_size(decoded.height, decoded.width, min(max(decoded.height, decoded.width), max_size))
    if decoded.min_decoded_size < MIN_DECODED_FRACTION * min(shape):
        decoded = DecodedImage(image.read_content(IMAGE_ROLE), image.files[IMAGE_ROLE].name, min(shape))
    return decoded.to_array() if decoded.min_decoded_size < min(shape) else decoded.to_resized_array(*shape)
