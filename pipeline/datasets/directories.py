"""Listing a custom directory: which files are images, which are their masks, and which are derived from either."""

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import suppress

from dermprep.pipeline.csv_io import decode_text
from dermprep.pipeline.datasets.names import TRAIN_VALIDATION_FRACTIONS, parse_split_name, tokenize_name
from dermprep.pipeline.datasets.pairing import Entry, EntryLookup, Listing
from dermprep.pipeline.datasets.paths import (
    ParsedPath,
    assign_image_ids,
    extract_group,
    parse_file_paths,
    sample_evenly,
)
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.masks.spec import FUSION_METHODS
from dermprep.pipeline.source_files import SourceFile

DECODE_SAMPLE_SIZE = 6  # files that detection decodes. The build decodes all, and fails one that differs from these
MIN_NATURAL_PNG_BYTES_PER_PIXEL = 0.1

CLASS_MASK_DIRECTORY = re.compile(r"(?<![^/])(labelsT[rs]|SegmentationClass(PNG)?|ann_dir)/", re.I)
CLASS_FILE = re.compile(r"(?<![^/])(dataset\.json|labelmap\.txt|(class|label)_names\.txt|_classes\.csv)$")
# Label Studio's PNG export.
BRUSH_FILE = re.compile(
    r"(?:^|/)task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-]*-[^-]+-(?P<label>.+)-\d+\.png$"
)

_CAMERA_EXTENSIONS = (".jpg", ".jpeg", ".heic", ".heif", ".webp")
_IMAGE_SUFFIXES = ("_orig", "_original", "_image", "_img")
# The second group matches the suffixes that an image may also have.
_MASK_SUFFIX = re.compile(
    r"(.+?)(?:[_ .-]?(?:mask|segmentation)|[_ .-](seg|gt|lesion|label|contour|outline|annotation))", re.I
)
_ANNOTATOR_SUFFIX = re.compile(r"(.+?)[_ .-](?:mask|seg|segmentation)[_ .-]?[^/]+", re.I)
_ANNOTATOR_WORDS = {"mask", "seg", "segmentation", "annotator", "annotation", "rater", "reader", "observer", "expert"}
_TRAIN_VALIDATION_DIRECTORY = re.compile(r"(?<![^/])train[_ -]?val(id|idation)?/", re.I)
_VOC_SPLIT_FILE = re.compile(r"(?:^|/)ImageSets/Segmentation/(\w+)\.txt$")
_NNUNET_EXTRA_CHANNEL = re.compile(r"(?<![^/])imagesT[rs]/.+_(?!0000)00\d\d\.\w+$", re.I)
_DERIVED_FILE_REASONS = {
    r"_superpixels\.\w+$": "ISIC's superpixels",
    r"_(overlay|stages)\.\w+$": "an overlay, or a figure of the lighting correction",
    r"_attribute_\w+\.png$": "a mask of a dermoscopic attribute",
    r"label_viz\.\w+$|(^|/)(Segmentation\w+|Annotations)Visualization/": "a visualization of annotations",
    r"(^|/)Segmentation(Object\w*|ClassNpy)/": "a mask of instances",
}
_DERIVED_FILE_KEYWORD = re.compile(
    "_superpixels|_overlay|_stages|_attribute_|label|visualization/|segmentation|img.png|palette/"
)

KeyedMasks = list[tuple[str, SourceFile]]  # each mask with the key of its image


def list_directory(files: list[SourceFile], root_name: str, group_by: str | None = None) -> Listing:
    """Pair the images and masks among the `files` of a directory named `root_name`."""
    listing = Listing()
    image_files = _exclude_derived_files(listing.filter_image_files(files), files, listing.ignored)
    candidates = list(zip(image_files, parse_file_paths(image_files, root_name), strict=True))
    candidate_keys = {path.key for _, path in candidates if path.role != "mask"}
    camera_keys = {path.key for file, path in candidates if _has_camera_extension(file) and not path.role}
    keys = [_find_image_key(file, path, candidate_keys, camera_keys) for file, path in candidates]
    misnamed = _find_images_named_like_masks(candidates, keys)
    images = []
    masks = []
    for (file, path), key in zip(candidates, keys, strict=True):
        if key is None or (misnamed and file in misnamed):
            images.append((file, path))
        else:
            masks.append((key, file))
    image_paths = [path for _, path in images]
    entries = (
        (path.key, Entry(image_id, file, split=path.split, group=extract_group(path, group_by), path=path.key))
        for image_id, (file, path) in zip(assign_image_ids(image_paths), images, strict=True)
    )
    masks = _strip_annotator_tags(masks, {path.key for path in image_paths})
    listing.add_pairs(entries, _pair_by_stem(masks, image_paths, root_name))
    if _has_train_validation_directory(listing.entries):
        listing.split_fractions = TRAIN_VALIDATION_FRACTIONS
    return listing


def select_annotator(listing: Listing, annotator: str | None) -> None:
    """Keep only the masks whose paths contain the words of `annotator`, outside the image's stem."""
    if annotator is None or annotator in FUSION_METHODS:
        return
    phrase = _join_words(annotator)
    mask_names = [mask.name for entry in listing.entries for mask in entry.masks]
    for entry in listing.entries:
        stem = entry.id.rpartition("/")[2]
        selected = tuple(mask for mask in entry.masks if phrase in _join_words(mask.name.replace(stem, "/", 1)))
        if excluded := [mask.name for mask in entry.masks if mask not in selected]:
            listing.ignored["another annotator's mask"] += excluded
        entry.masks = selected
    if not any(entry.masks for entry in listing.entries):
        examples = f"Their names are like {format_truncated_list(mask_names, 4)}" if mask_names else "There are none"
        raise DermprepError(
            f"No mask has {annotator} in its name. {examples}. "
            f"Set `annotator=` to a part of such a name, or to {' or '.join(FUSION_METHODS)}."
        )


def read_voc_splits(listing: Listing, files: Sequence[SourceFile]) -> None:
    """Set the split of each image that a list in ``ImageSets/Segmentation/`` names."""
    lookup = EntryLookup(listing.entries)
    for file in files:
        if (match := _VOC_SPLIT_FILE.search(file.name)) and (split := parse_split_name(match[1])):
            listing.parsed_files.add(file.name)
            for number, name in enumerate(map(str.strip, decode_text(file.read_bytes()).splitlines()), start=1):
                if indices := lookup.match_name(name):
                    entry = listing.entries[indices[0]]
                    if entry.split not in ("", split):
                        entry.table_error = f"{file.name} lists it, but it is in {entry.split} too. Keep one."
                    entry.split = split
                elif name:
                    listing.rows_without_image.append(f"{name} ({file.name}, line {number})")


def check_single_file_cases(files: Sequence[SourceFile]) -> None:
    """Raise if an nnU-Net case has a file for each channel."""
    names = {file.name for file in files if "imagesT" in file.name}
    for name in filter(_NNUNET_EXTRA_CHANNEL.search, names):
        if re.sub(r"_\d{4}(?=\.\w+$)", "_0000", name) in names:
            raise DermprepError(
                f"{name} is one channel of an image. Save each case as one RGB file that ends in _0000."
            )


def is_brush_file(file: SourceFile) -> bool:
    return "task-" in file.name and bool(BRUSH_FILE.search(file.name))


def _has_train_validation_directory(entries: Sequence[Entry]) -> bool:
    """Return whether there is a test split, and all images without a split are in a directory such as ``TrainVal``."""
    unsplit = (entry.image.name for entry in entries if not entry.split)
    return all(map(_TRAIN_VALIDATION_DIRECTORY.search, unsplit)) and {"", "test"} <= {entry.split for entry in entries}


def _join_words(name: str) -> str:
    """Return the words of `name` with a space around each, so that a substring test matches whole words."""
    return f" {' '.join(tokenize_name(name))} "


def _exclude_derived_files(
    image_files: list[SourceFile], all_files: Sequence[SourceFile], ignored: MutableMapping[str, list[str]]
) -> list[SourceFile]:
    """Return `image_files` without those that tools derive from images and masks, which are added to `ignored`."""
    candidates = [file for file in image_files if _DERIVED_FILE_KEYWORD.search(file.name.lower())]  # a fast prefilter
    if not candidates:
        return image_files
    stems = {file.name.rpartition(".")[0] for file in image_files}
    json_stems = {file.name.removesuffix(".json") for file in all_files if file.name.endswith(".json")}
    labelme_roots = {file.name.partition("JPEGImages/")[0] for file in image_files if "JPEGImages/" in file.name}
    derived_names = set()
    for file in candidates:
        directory, _, file_name = file.name.rpartition("/")
        original = directory.removesuffix("_json")
        reason = next((x for pattern, x in _DERIVED_FILE_REASONS.items() if re.search(pattern, file.name, re.I)), "")
        if "Visualization/" in file.name and file.name.partition("Visualization/")[0] in labelme_roots:
            reason = "a visualization of annotations"
        elif "Palette/" in file.name and file.name.replace("Palette/", "Annotations/").rpartition(".")[0] in stems:
            reason = "a visualization of annotations"  # DFUTissue's colored copy of a mask
        elif original in stems and file_name in ("img.png", "label.png") and f"{directory}/label" in stems:
            is_redundant = file_name == "img.png" or original in json_stems
            reason = "labelme's export of a file that the source has" * is_redundant
        if reason:
            ignored[reason].append(file.name)
            derived_names.add(file.name)
    return [file for file in image_files if file.name not in derived_names]


def _has_camera_extension(file: SourceFile) -> bool:
    return file.name.lower().endswith(_CAMERA_EXTENSIONS)


def _find_image_key(file: SourceFile, path: ParsedPath, image_keys: set[str], camera_keys: set[str]) -> str | None:
    """Return the key of the image whose mask `file` is, or None if `file` is an image.

    `image_keys` are those of the files outside mask directories. `camera_keys` are those of the files that have a
    camera's extension and no role.
    """
    key = path.key
    if key == "label" or key.endswith("/label"):  # labelme exports x.json as x_json/img.png and x_json/label.png
        candidates = (key.removesuffix("label") + "img", key.removesuffix("/label").removesuffix("_json"))
        if image_key := next((x for x in candidates if x in image_keys and x != key), None):
            return image_key
    if path.role == "mask" and key in image_keys:
        return key
    suffix_match = _MASK_SUFFIX.fullmatch(path.name)
    base_key = path.create_key(suffix_match[1]) if suffix_match else key
    if suffix_match and base_key not in image_keys:  # x_contour beside x_orig
        base_key = next((base_key + x for x in _IMAGE_SUFFIXES if base_key + x in image_keys), base_key)
    if path.role == "mask" or (suffix_match and base_key in image_keys):
        return base_key
    if path.role == "image" or _has_camera_extension(file):
        return None
    if (tag_match := _ANNOTATOR_SUFFIX.fullmatch(path.name)) and path.create_key(tag_match[1]) in image_keys:
        return key
    if key in camera_keys or (suffix_match and not suffix_match[2]):  # x.png beside x.jpg, or a mask with no image
        return base_key
    return None


def _find_images_named_like_masks(
    candidates: Sequence[tuple[SourceFile, ParsedPath]], keys: Sequence[str | None]
) -> set[SourceFile]:
    """Outside a mask directory, a suffix such as that of ``arm_lesion.jpg`` is weak evidence, so the pixels decide.

    All files with one suffix and extension are decoded only if a sample of them contains a natural image.
    """
    files_by_suffix = defaultdict(list)
    for (file, path), key in zip(candidates, keys, strict=True):
        if key is not None and path.role != "mask":
            match = _MASK_SUFFIX.fullmatch(path.name)
            if match and (match[2] or _has_camera_extension(file)):
                files_by_suffix[match[2], file.name.rpartition(".")[2]].append(file)
    images: set[SourceFile] = set()
    for files in files_by_suffix.values():
        if any(map(_is_natural_image_file, sample_evenly(files, DECODE_SAMPLE_SIZE))):
            images.update(filter(_is_natural_image_file, files))
    return images


def _is_natural_image_file(file: SourceFile) -> bool:
    with suppress(InvalidImageError, OSError):
        content = file.read_bytes()
        if content.startswith(b"\x89PNG") and len(content) > 24:
            width, height = struct.unpack_from(">II", content, 16)
            if len(content) < MIN_NATURAL_PNG_BYTES_PER_PIXEL * width * height:
                return False  # saves most sources the 0.4 s that importing the decoders takes
        from dermprep.pipeline.masks.decode import is_natural_image

        return is_natural_image(content, file.name)
    return False


def _strip_annotator_tags(masks: KeyedMasks, image_keys: Collection[str]) -> KeyedMasks:
    """Give masks such as ``ann/x`` and ``x_bob`` the key of the image ``x``.

    A single ``x_2`` may be the mask of a missing image. So a tag is accepted only if it contains a word such as
    ``rater``, if it is one of several on an image that has no untagged mask, or if all masks are tagged.
    """
    mask_keys = {key for key, _ in masks}
    parses = {key: next(_iterate_tag_parses(key, image_keys), None) for key in mask_keys if key not in image_keys}
    if not parses:
        return masks
    tags_by_image = defaultdict(set)
    for image_key, tag in filter(None, parses.values()):
        tags_by_image[image_key].add(tag)
    accepted = {tag for key, tags in tags_by_image.items() if len(tags) > 1 and key not in mask_keys for tag in tags}
    all_tags = set().union(*tags_by_image.values())
    accepted.update(tag for tag in all_tags if _ANNOTATOR_WORDS.intersection(tokenize_name(tag)))
    if len(tags_by_image) > max(len(image_keys) / 2, 1) and mask_keys.isdisjoint(image_keys):
        accepted = all_tags
    untagged_keys = {key: parse[0] for key, parse in parses.items() if parse and parse[1] in accepted}
    return [(untagged_keys.get(key, key), file) for key, file in masks]


def _iterate_tag_parses(mask_key: str, image_keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (image key, tag) for each directory, and then each suffix, without which `mask_key` is an image's."""
    parts = mask_key.split("/")
    for index, directory in enumerate(parts[:-1]):
        if (image_key := "/".join(parts[:index] + parts[index + 1 :])) in image_keys:
            yield image_key, directory
    for separator in reversed(list(re.finditer(r"[_ .-](?=[^/]+$)", mask_key))):
        if mask_key[: separator.start()] in image_keys:
            yield mask_key[: separator.start()], mask_key[separator.end() :]


def _pair_by_stem(masks: KeyedMasks, images: Sequence[ParsedPath], root_name: str) -> KeyedMasks:
    """Give each unpaired mask the key of the only image with its stem, if that image has no mask.

    If other masks pair by path, a mask in a subdirectory belongs to a missing image of that subdirectory.
    """
    image_keys = {image.key for image in images}
    mask_keys = {key for key, _ in masks}
    if mask_keys <= image_keys:
        return masks
    images_by_stem = defaultdict(list)
    for image in images:
        images_by_stem[image.name.rpartition("/")[2]].append(image)
    stem_counts = Counter(key.rpartition("/")[2] for key in mask_keys)
    pairs_by_path = not mask_keys.isdisjoint(image_keys)
    paired = []
    for (key, file), mask in zip(masks, parse_file_paths([file for _, file in masks], root_name), strict=True):
        stem = key.rpartition("/")[2]
        if len(images_by_stem[stem]) == stem_counts[stem] == 1 and not (pairs_by_path and mask.custom_directories):
            (image,) = images_by_stem[stem]
            key = image.key if mask.split in ("", image.split) or not image.split else key
        paired.append((key, file))
    return paired
