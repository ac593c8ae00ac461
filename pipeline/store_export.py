"""`export`: writing a store's images, masks, splits and channels in the layouts of other tools."""

import io
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from dermprep.pipeline.datasets.annotations.formats import (
    COCO_CHECKED_KEY,
    create_coco_document,
)
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_empty_directory, write_atomically
from dermprep.pipeline.grouping import assign_group_folds, find_connected_components
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.decode import encode_png
from dermprep.pipeline.masks.class_files import CLASS_LIST_NAME, encode_class_list, get_attribute_suffixes
from dermprep.pipeline.masks.segmentation import convert_to_label_map
from dermprep.pipeline.masks.spec import IGNORE_INDEX
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.plotting import get_class_palette
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.provenance.outputs import OutputDirectory, stage_directory
from dermprep.pipeline.resources import get_thread_count
from dermprep.pipeline.store.reader import Store, open_store
from dermprep.pipeline.store.rows import Row

MAX_NAME_BYTES = 230  # of 255, which leaves room for a row index, a channel index and an extension
NNUNET_FOLD_COUNT = 5
IGNORE_NAME = "ignore"  # of the COCO category or nnU-Net label that follows the classes


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes
    ----------
    out : Path
        The output directory.
    images : int
        The number of exported images.
    left_out : list of str
        The ids of images that are excluded because the format requires a mask.
    failed : dict of str to str
        The error message of each image that is excluded because it failed to build, by id.
    """

    out: Path
    images: int
    left_out: list[str]
    failed: dict[str, str]


def export(
    store: StrPath,
    out: StrPath,
    format: str = "folder",
    *,
    channels: str | Sequence[str] = RGB,
    workers: int | None = None,
    progress: Progress = SILENT,
) -> ExportResult:
    """Export a store's images, masks, splits and channels at the store's size, without padding.

    The source is not needed.

    Parameters
    ----------
    store : str or path-like
        The store's path or fsspec URL.
    out : str or path-like
        A new or empty local directory. It stays empty if the export fails.
    format : {"folder", "coco", "nnunet"}
        ``folder`` has image and mask files by split, ``coco`` has a COCO annotation file for each split, and
        ``nnunet`` is an nnU-Net raw dataset. All have a ``metadata.csv``.
    channels : str or sequence of str
        Channel names, which may be comma-separated. ``folder`` and ``coco`` write each channel besides ``rgb`` as a
        ``.npy`` file of shape (S, S) or (C, S, S).
    workers : int, optional
        The maximum number of threads. The default is one for each core, up to 8.
    progress : Progress
        Receives progress events.

    Returns
    -------
    ExportResult
        The directory `out`, the number of `images`, the ids `left_out` for lack of a mask, and the `failed` ids with
        their build errors.

    Examples
    --------
    >>> export("cache/isic.zarr", "exported", "coco", channels="rgb,gray").left_out
    []
    """
    if format not in WRITERS:
        raise DermprepError(f"`format={format!r}` must be one of {', '.join(WRITERS)}.")
    reader = open_store(store)
    channel_names = reader.choose_channels(channels)
    check_empty_directory(out, "empty")
    ready_rows = reader.select(needs=channel_names)
    reader.warn_of_failures(channel_names)
    writer_class = WRITERS[format]
    rows = [row for row in ready_rows if writer_class.is_exportable(reader.rows[row])]
    if not rows:
        raise DermprepError(
            f"{reader} has no image with a mask, which `format={format!r}` needs. Try `format='folder'`."
        )
    progress.start("Exporting", len(rows))
    with stage_directory(OutputDirectory(out, "prep export", input_digest=reader.compute_input_digest(rows))) as path:
        writer = writer_class(reader, rows, channel_names, path)
        with ThreadPoolExecutor(thread_count := get_thread_count(workers)) as pool:
            for _ in pool.map(writer.write_row, rows, buffersize=8 * thread_count):
                progress.advance()
        writer.write_metadata()
    progress.finish()
    excluded_ids = [reader.ids[row] for row in sorted(set(ready_rows).difference(rows))]
    return ExportResult(Path(out), len(rows), excluded_ids, reader.get_failures(channel_names))


class DirectoryWriter:
    """Writes ``<split>/images`` and ``<split>/masks``, and ``.npy`` files in ``<split>/<channel>`` for other channels.

    `write_row` may be called from several threads. `write_metadata` is called once, after all `rows`.
    """

    unsafe_pattern = r'[\\:*?"<>|\x00-\x1f]|(?<![^/])[./]'  # replaced in file names; an id's directories are kept

    def __init__(self, store: Store, rows: Sequence[int], channels: Sequence[str], out: Path) -> None:
        self.store = store
        self.rows = rows
        self.channels = channels
        self.out = out
        self.classes = store.parameters.target_classes
        self.has_label_maps = store.parameters.mask_classes is not None and not self.classes.overlap
        self.names: dict[int, str] = {}  # file names without extension, unique on case-insensitive file systems too
        used_names = set()
        for row in rows:
            name = "/".join(map(_truncate_name, re.sub(self.unsafe_pattern, "_", store.ids[row]).split("/")))
            while name.casefold() in used_names:
                name += f"-{row}"
            used_names.add(name.casefold())
            self.names[row] = name

    @staticmethod
    def is_exportable(row: Row) -> bool:
        """Return whether the format can represent `row`."""
        return True

    def write_row(self, row: int) -> None:
        """Write the files of one image."""
        self.write_channels(row)
        if not self.store.rows[row].has_mask:
            return
        masks = self.read_class_masks(row)
        if self.has_label_maps:
            content = encode_png(convert_to_label_map(masks), {}, get_class_palette(len(masks)))
            return write_atomically(self.out / self.get_path(row, "masks"), content)
        suffixes = get_attribute_suffixes(self.classes.names) if self.classes.overlap else [""]
        for suffix, mask in zip(suffixes, masks, strict=True):
            if IGNORE_INDEX not in mask:  # a class that is unknown has no file
                write_atomically(self.out / self.get_path(row, "masks", f"{suffix}.png"), encode_png(mask * 255, {}))

    def write_metadata(self) -> None:
        """Write the files that describe all images."""
        self.write_table([self.get_path(row, "images") for row in self.rows])
        if self.has_label_maps:
            write_atomically(self.out / CLASS_LIST_NAME, encode_class_list(self.classes.names))

    def read_values(self, name: str, row: int) -> np.ndarray:
        """Return the (h, w) or (C, h, w) values of a channel, without padding."""
        return self.store.get_frame(row).remove_padding(self.store.read(name, row))

    def read_image(self, row: int) -> np.ndarray:
        return np.moveaxis(self.read_values(RGB, row), 0, 2)

    def read_class_masks(self, row: int) -> np.ndarray:
        return self.store.get_frame(row).remove_padding(self.store.read_class_masks([row])[0])

    def get_path(self, row: int, subdirectory: str, extension: str = ".png") -> str:
        return f"{self.store.rows[row].split}/{subdirectory}/{self.names[row]}{extension}"

    def write_channels(self, row: int) -> None:
        write_atomically(self.out / self.get_path(row, "images"), encode_png(self.read_image(row), {}))
        for name in self.channels:
            if name != RGB:
                buffer = io.BytesIO()
                np.save(buffer, self.read_values(name, row))
                write_atomically(self.out / self.get_path(row, name, ".npy"), buffer.getvalue())

    def write_table(self, image_paths: Sequence[str]) -> None:
        records = [self.store.rows[row] for row in self.rows]
        values = [
            [path, row.id, row.split, row.label, row.group] for path, row in zip(image_paths, records, strict=True)
        ]
        header = ["image", "store_id", "split", "label", "group"]
        write_atomically(self.out / "metadata.csv", self.store.encode_table(self.rows, header, values))

    def write_json(self, name: str, content: Any) -> None:
        write_atomically(self.out / name, msgspec.json.encode(content))


class CocoWriter(DirectoryWriter):
    """Writes the masks to ``annotations/instances_<split>.json``, in lossless run-length encoding."""

    def __init__(self, store: Store, rows: Sequence[int], channels: Sequence[str], out: Path) -> None:
        super().__init__(store, rows, channels, out)
        self.annotations: dict[int, list[dict[str, Any]]] = {}

    @staticmethod
    def is_exportable(row: Row) -> bool:
        return row.has_mask  # in COCO, an image without annotations has no lesion

    def write_row(self, row: int) -> None:
        from pycocotools import mask as coco

        self.write_channels(row)
        masks = self.read_class_masks(row)
        is_ignored = (masks == IGNORE_INDEX).any(axis=0)
        if self.classes.overlap and is_ignored.any():
            raise DermprepError(
                f"COCO cannot say that a class of {self.store.ids[row]} is unknown. Use `format='folder'`."
            )
        self.annotations[row] = []
        for category_id, mask in enumerate([*(masks == 1), is_ignored], start=1):
            if not mask.any():
                continue
            rle_mask = coco.encode(np.asfortranarray(mask, np.uint8))
            self.annotations[row].append(
                {
                    "image_id": row + 1,
                    "category_id": category_id,
                    "segmentation": {"size": rle_mask["size"], "counts": rle_mask["counts"].decode()},
                    "area": int(coco.area(rle_mask)),
                    "bbox": coco.toBbox(rle_mask).tolist(),
                    "iscrowd": 0,
                }
            )

    def write_metadata(self) -> None:
        self.write_table([self.get_path(row, "images") for row in self.rows])
        names = self.classes.names
        if any(item["category_id"] > len(names) for items in self.annotations.values() for item in items):
            names = (*names, IGNORE_NAME)
        for split in sorted({self.store.rows[row].split for row in self.rows}):
            rows = [row for row in self.rows if self.store.rows[row].split == split]
            images = [
                {
                    "id": row + 1,
                    "file_name": self.get_path(row, "images"),
                    **dict(zip(("height", "width"), self.store.get_frame(row).content.shape, strict=True)),
                    COCO_CHECKED_KEY: True,
                }
                for row in rows
            ]
            annotations = [
                {"id": row * len(names) + item["category_id"], **item} for row in rows for item in self.annotations[row]
            ]
            self.write_json(f"annotations/instances_{split}.json", create_coco_document(images, annotations, names))


class NnUnetWriter(DirectoryWriter):
    """Writes an nnU-Net raw dataset: a PNG for each case if only RGB is exported, else a float32 TIFF per channel."""

    unsafe_pattern = r"[^A-Za-z0-9_-]"

    def __init__(self, store: Store, rows: Sequence[int], channels: Sequence[str], out: Path) -> None:
        super().__init__(store, rows, channels, out)
        if self.classes.overlap:
            raise DermprepError(f"The classes of {store} overlap, and nnU-Net's cannot. Use `format='folder'`.")
        self.labels = {name: label for label, name in enumerate(("background", *self.classes.names))}

    @staticmethod
    def is_exportable(row: Row) -> bool:
        return row.has_mask or row.split == "test"

    @property
    def extension(self) -> str:
        return ".png" if tuple(self.channels) == (RGB,) else ".tif"

    def write_row(self, row: int) -> None:
        shape = self.store.get_frame(row).content.shape
        if self.extension == ".png":
            images = [self.read_image(row)]
        else:
            values = [self.read_values(name, row).reshape(-1, *shape) for name in self.channels]
            images = list(np.concatenate(values, dtype=np.float32))
        for index, image in enumerate(images):
            self.write_image(self.get_case_path(row, "images", f"_{index:04}"), image)
        if self.store.rows[row].has_mask:
            labels = convert_to_label_map(self.read_class_masks(row))
            if IGNORE_INDEX in labels:  # nnU-Net needs the next label
                labels[labels == IGNORE_INDEX] = self.labels[IGNORE_NAME] = len(self.classes.names) + 1
            self.write_image(self.get_case_path(row, "labels"), labels)

    def write_metadata(self) -> None:
        training_rows = [row for row in self.rows if self.store.rows[row].split != "test"]
        self.write_table([self.get_case_path(row, "images", "_0000") for row in self.rows])
        self.write_folds(training_rows)
        names = [f"{name}{index}" for name in self.channels for index in range(self.store.outputs[name].channel_count)]
        description = {
            "channel_names": {str(index): name for index, name in enumerate(names)},
            "labels": self.labels,
            "numTraining": len(training_rows),
            "file_ending": self.extension,
            "overwrite_image_reader_writer": "NaturalImage2DIO",
        }
        self.write_json("dataset.json", description)

    def get_case_path(self, row: int, directory_prefix: str, channel_suffix: str = "") -> str:
        split_suffix = "Ts" if self.store.rows[row].split == "test" else "Tr"
        return f"{directory_prefix}{split_suffix}/{self.names[row]}{channel_suffix}{self.extension}"

    def write_image(self, name: str, pixels: np.ndarray) -> None:
        if self.extension == ".png":
            return write_atomically(self.out / name, encode_png(pixels, {}))
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "TIFF")
        write_atomically(self.out / name, buffer.getvalue())

    def write_folds(self, rows: Sequence[int]) -> None:
        """Write ``splits_final.json``, in which each group and its duplicates are in one fold.

        nnU-Net splits at random for any fold that the file lacks, so with under five groups the folds are repeated.
        """
        row_set = set(rows)
        components = find_connected_components(range(len(self.store)), self.store.manifest.get_linked_rows())
        groups = [group for component in components if (group := [row for row in component if row in row_set])]
        fold_count = min(len(groups), NNUNET_FOLD_COUNT)
        if fold_count < 2:
            logger.warning("splits_final.json is not written: cross-validation needs 2 groups, not %d.", len(groups))
            return
        shuffle_keys = [compute_value_digest(self.store.parameters.seed, self.store.ids[group[0]]) for group in groups]
        row_folds = assign_group_folds(groups, fold_count, shuffle_keys)
        splits = [
            {
                "train": [self.names[row] for row in rows if row_folds[row] != fold % fold_count],
                "val": [self.names[row] for row in rows if row_folds[row] == fold % fold_count],
            }
            for fold in range(NNUNET_FOLD_COUNT)
        ]
        self.write_json("splits_final.json", splits)


WRITERS: dict[str, type[DirectoryWriter]] = {"folder": DirectoryWriter, "coco": CocoWriter, "nnunet": NnUnetWriter}


def _truncate_name(name: str) -> str:
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
