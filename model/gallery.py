"""A self-contained HTML gallery of thumbnails. It is paginated, so a browser lays out only one page of cards."""

import base64
import html
import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np

from dermprep.model.data.samples import Sample
from dermprep.pipeline.images.resize import fit_size
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.plotting import draw_class_contours, draw_contours, encode_jpeg, resize_bicubic

CARDS_PER_PAGE = 100
THUMBNAIL_SIZE_PIXELS = 288


class Card(NamedTuple):
    """One figure of a gallery."""

    images: list[bytes]  # JPEG or WebP files, shown in a row
    title: str
    caption_lines: list[str]
    data: Mapping[str, Any] | None = None  # for the script of a template that extends the gallery


class Section(NamedTuple):
    """One tab of a gallery."""

    title: str
    cards: Sequence[Card]


def render_gallery(
    title: str,
    notes: Sequence[str],
    sections: Sequence[Section],
    template_name: str = "gallery.html",
    settings: Mapping[str, Any] | None = None,
) -> bytes:
    """Return the HTML document, with `notes` as paragraphs below `title`. Empty `sections` are omitted.

    `template_name` is the path in this package of the gallery's template, or of one that extends it and takes
    `settings`.
    """
    loader = jinja2.FunctionLoader(lambda name: files(__package__).joinpath(name).read_text("utf-8"))
    template = jinja2.Environment(loader=loader, autoescape=True).get_template(template_name)
    return template.render(
        settings=settings,
        title=title,
        notes=notes,
        sections=[section for section in sections if section.cards],
        cards_per_page=CARDS_PER_PAGE,
        serialize_cards=_serialize_cards,
    ).encode()


def parse_gallery(document: bytes) -> dict[str, list[Card]]:
    """Return the cards of a `document` from `render_gallery`, by section title."""
    text = document.decode()
    # The template escapes every "<" in its data, so these patterns match only its own markup.
    titles = [html.unescape(title) for title in re.findall(r'<button class="section">([^<]*) \(\d+\)<', text)]
    sections: dict[str, list[Card]] = {title: [] for title in titles}
    for index, block in re.findall(r'<script type="application/json" data-section="(\d+)">([^<]*)<', text):
        for card in json.loads(block):
            images = list(map(base64.b64decode, card["pictures"]))
            sections[titles[int(index)]].append(Card(images, card["title"], card["lines"], card.get("data")))
    return sections


def create_thumbnail(
    sample: Sample,
    truth: RunLengthMask | None = None,
    predicted: RunLengthMask | None = None,
    size: int = THUMBNAIL_SIZE_PIXELS,
) -> bytes:
    """Return a JPEG of the stored image of `sample`, with the contours of the masks `truth` and `predicted`.

    It has the source image's aspect ratio, and `size` pixels on its longer edge.
    """
    rgb = restore_image(sample, size)
    masks = (mask.to_resized_array(*rgb.shape[:2]) if mask else None for mask in (truth, predicted))
    return encode_jpeg(draw_contours(rgb, *masks))


def create_class_thumbnail(sample: Sample, segmentations: Sequence[Segmentation]) -> bytes:
    """As `create_thumbnail`, with a copy of the image for each of `segmentations`, and a color for each class."""
    rgb = restore_image(sample, THUMBNAIL_SIZE_PIXELS)
    panels = [
        draw_class_contours(rgb, [mask.to_resized_array(*rgb.shape[:2]) for mask in x.masks]) for x in segmentations
    ]
    return encode_jpeg(np.vstack(panels))


def restore_image(sample: Sample, size: int) -> np.ndarray:
    """Return the stored image in the frame of the source image. What a crop has cut off is gray."""
    frame = sample.frame
    shape = fit_size(frame.height, frame.width, size)
    crop = frame.scale_crop(*shape)
    rgb = np.full((*shape, 3), 128, np.uint8)
    rgb[crop.slices] = resize_bicubic(sample.store.read_image(sample.row)[frame.content.slices], *crop.shape)
    return rgb


def _serialize_cards(cards: Sequence[Card]) -> list[dict[str, object]]:
    """Return the JSON form of `cards`. Its keys are a stored format, since `predict` reads existing galleries."""
    return [
        {
            "pictures": [base64.b64encode(image).decode() for image in card.images],
            "title": card.title,
            "lines": card.caption_lines,
            "data": card.data,
        }
        for card in cards
    ]
