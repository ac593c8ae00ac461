"""Synchronization of a manifest's rows with a source listing: stable ids, changed files and row failures.

These functions change the manifest in memory, and write nothing.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain

from dermprep.pipeline.datasets.pairing import (
    IMAGE_ROLE,
    MASK_ROLE,
    PREDICTION_ROLE,
    Entry,
    Listing,
    get_base_role,
    is_source_role,
)
from dermprep.pipeline.datasets.tables.pairs import group_audit_pairs
from dermprep.pipeline.errors import DermprepError, InvalidImageError, format_truncated_list
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.masks.spec import (
    AMBIGUOUS,
    HOLLOW,
    MAX_CLASS_COUNT,
    NO_LESION_VALUE,
    SEVERAL_CLASSES_ADVICE,
    UNFILLED_CONTOUR_MESSAGE,
)
from dermprep.pipeline.outputs.registry import MASK, RGB
from dermprep.pipeline.outputs.spec import ArraySpec, find_dependents
from dermprep.pipeline.source_files import SourceFile
from dermprep.pipeline.store.manifest import BLOCK_SIZE, Manifest
from dermprep.pipeline.store.rows import FileState, Row

HASH_THREAD_COUNT = 8
HASH_BATCH_SIZE = 64  # files
MAX_EXCEPTION_FRACTION = 0.25  # a convention that more of a source's masks follow is not an exception

_ROLE_DESCRIPTIONS = {IMAGE_ROLE: "image", MASK_ROLE: "mask", PREDICTION_ROLE: "predicted mask"}
_BINARY_VALUES = frozenset({"0", "255"})
_BLACK_OR_WHITE_PATTERN = re.compile(r"0|2[45]\d|65535|#000000|#(f.){3}")
_CLASS_INDICES = frozenset(map(str, range(1, MAX_CLASS_COUNT)))

ChangedRoles = dict[str, list[str]]  # the roles of the files whose content has changed, by image id
RowErrors = Iterator[tuple[int, str]]  # a row index and its error message


def synchronize_rows(
    manifest: Manifest, listing: Listing, source: str, store: str, accept_changes: bool, is_fallback_source: bool
) -> dict[int, Entry]:
    """Append the new images of `listing`, and invalidate the outputs of changed and removed ones.

    Call it before `Manifest.update_specs`, while the rows still list the values that would be lost.

    Parameters
    ----------
    source, store
        The locations of the listed source and of the store.
    accept_changes
        Do not raise if most images, masks or labels are missing or different.
    is_fallback_source
        `source` is the default path, which the caller did not pass and the store did not record.

    Returns
    -------
    dict
        The entry of each row that is in the source, by row index.
    """
    assign_stable_ids(manifest.rows, listing.entries)
    if manifest.parameters.pairs:
        group_audit_pairs(listing, manifest.parameters.pairs, os.path.basename(store))
    entries_by_id = {entry.id: entry for entry in listing.entries}
    rows = [row for row in manifest.rows if not row.removed]
    changes = _find_changed_files((row, entries_by_id[row.id]) for row in rows if row.id in entries_by_id)
    if is_fallback_source and (ids := [row.id for row in rows if row.id not in entries_by_id or row.id in changes]):
        raise DermprepError(
            f"The store's source {manifest.source} is absent, and {source} differs from it in "
            f"{format_truncated_list(ids, 3)}. Nothing was changed. Pass the `source=` to build from."
        )
    if not accept_changes:
        _check_change_fraction(rows, entries_by_id, changes, source, has_moved=source != manifest.source)
    existing_ids = {row.id for row in manifest.rows}
    manifest.rows += [Row(entry.id) for entry in listing.entries if entry.id not in existing_ids]
    manifest.source = source
    manifest.source_spec = listing.spec
    specs = manifest.specs
    entries = {}
    for index, row in enumerate(manifest.rows):
        if entry := entries_by_id.get(row.id):
            entries[index] = entry
            if row.id in changes:
                manifest.dirty_blocks.add(index // BLOCK_SIZE)
            _update_row(row, entry, changes.get(row.id, ()), specs)
        elif not row.removed:  # it keeps its split, in case it is restored
            manifest.rows[index] = Row(row.id, row.split, row.is_split_final, path=row.path, removed=True)
            manifest.dirty_blocks.add(index // BLOCK_SIZE)
    manifest.metadata = _align_metadata(listing, manifest.rows)
    return entries


def assign_stable_ids(rows: list[Row], entries: list[Entry]) -> None:
    """Give each of `entries` the id under which `rows` has its image, or else an unused id.

    A listing's ids are the shortest unique forms of its paths, so they change when other images are added or removed.
    An image must keep its id to keep its row and split.
    """
    entries_by_path = {entry.path: entry for entry in entries if entry.path}
    if not entries_by_path or not rows:
        return
    ids_by_path: dict[str, str] = {}
    unmatched_rows = []
    for row in rows:
        entry = entries_by_path.get(row.path or row.id)
        if entry and entry.path not in ids_by_path and _has_same_image_signature(row, entry):
            ids_by_path[entry.path] = row.id
        else:
            unmatched_rows.append(row)
    entries_by_possible_id = defaultdict(list)
    for entry in entries:
        if entry.path not in ids_by_path:
            for image_id in _list_possible_ids(entry):
                entries_by_possible_id[image_id].append(entry)
    for is_match in (_has_same_content, _has_same_path, _has_same_id):
        remaining_rows = []
        for row in unmatched_rows:
            candidates = [entry for entry in entries_by_possible_id.get(row.id, ()) if entry.path not in ids_by_path]
            candidates.sort(key=lambda entry: not _has_same_path(row, entry))
            if len(candidates) == 1 and _has_same_id(row, candidates[0]) and _has_same_path(row, candidates[0]):
                ids_by_path[candidates[0].path] = row.id
            elif match := next((entry for entry in candidates if is_match(row, entry)), None):
                ids_by_path[match.path] = row.id
            else:
                remaining_rows.append(row)
        unmatched_rows = remaining_rows
    used_ids = {row.id for row in rows}
    for entry in entries:
        if entry.path not in ids_by_path:
            ids_by_path[entry.path] = next(name for name in _generate_new_ids(entry) if name not in used_ids)
            used_ids.add(ids_by_path[entry.path])
        entry.id = ids_by_path[entry.path]


def invalidate_file(row: Row, role: str, specs: Mapping[str, ArraySpec]) -> None:
    """Drop the state of the file `role` from `row`, and every output that depends on that file."""
    base_role = get_base_role(role)
    row.invalidate_outputs(find_dependents(specs, [base_role]), f"its {_ROLE_DESCRIPTIONS[base_role]} changed")
    row.files = {other_role: state for other_role, state in row.files.items() if other_role != role}
    row.has_mask &= MASK in row.outputs


def update_failures(manifest: Manifest, entries: Mapping[int, Entry]) -> None:
    """Fail each row whose entry has an error or whose mask is inconsistent, and clear the failures that have ended."""
    mask_errors = _find_mask_errors(manifest)
    required_outputs = manifest.required_outputs
    for index, entry in entries.items():
        row = manifest.rows[index]
        if error := entry.error or mask_errors.get(index):
            row.failure = error
            row.is_failure_permanent = False
        elif not row.is_failure_permanent and row.failure and row.outputs >= required_outputs:
            row.failure = ""


def _list_possible_ids(entry: Entry) -> set[str]:
    """Return every id that an earlier build may have given to the image of `entry`."""
    ids = {entry.id, entry.image.name}
    for path in (entry.path, entry.image.name.rpartition(".")[0]):
        parts = path.split("/")
        ids.update("/".join(parts[start:]) for start in range(len(parts)))
    return ids


def _generate_new_ids(entry: Entry) -> Iterator[str]:
    """Yield ids for a new image, from the shortest to the longest."""
    yield from (entry.id, entry.path, entry.image.name.rpartition(".")[0], entry.image.name, entry.image.location)


def _has_same_image_signature(row: Row, entry: Entry) -> bool:
    # The image's role sorts first.
    return bool(entry.image.signature) and row.signatures.partition(" ")[0] == entry.image.signature


def _has_same_content(row: Row, entry: Entry) -> bool:
    if _has_same_image_signature(row, entry):
        return True
    state = row.files.get(IMAGE_ROLE)
    return bool(state and state.digest and state.digest == _compute_file_digest(entry.image))


def _has_same_path(row: Row, entry: Entry) -> bool:
    return entry.path == (row.path or row.id)


def _has_same_id(row: Row, entry: Entry) -> bool:
    return entry.id == row.id


def _find_changed_files(pairs: Iterable[tuple[Row, Entry]]) -> ChangedRoles:
    """Compare each row's files with its entry's. A file is read only if its signature has changed."""
    changes: ChangedRoles = {}
    unverified = []
    for row, entry in pairs:
        if row.has_same_signatures(entry):
            continue
        files = entry.get_files()
        states = row.files
        if not entry.has_unreadable_annotation and (
            roles := list(filter(is_source_role, files.keys() ^ states.keys()))
        ):
            changes[row.id] = roles
        for role, file in files.items():
            state = states.get(role)
            was_read = state and (state.digest or row.is_failure_permanent)
            if was_read and not (file.signature and file.signature == states[role].signature):
                unverified.append((row, role, file))
    batches = batched((file for _, _, file in unverified), HASH_BATCH_SIZE, strict=False)
    with ThreadPoolExecutor(HASH_THREAD_COUNT) as pool:
        digests = chain.from_iterable(pool.map(lambda files: list(map(_compute_file_digest, files)), batches))
        for (row, role, file), digest in zip(unverified, digests, strict=True):
            if digest == row.files[role].digest:
                row.set_file_state(role, FileState(digest, file.signature))
            else:
                changes.setdefault(row.id, []).append(role)
    return changes


def _compute_file_digest(file: SourceFile) -> str | None:
    """Return "" if `file` is rejected without being read, as a row records it, and None if reading it fails."""
    try:
        return file.compute_content_digest(file.read_bytes())
    except InvalidImageError:
        return ""
    except OSError:
        return None


def _check_change_fraction(
    rows: list[Row], entries_by_id: dict[str, Entry], changes: ChangedRoles, source: str, has_moved: bool
) -> None:
    """Raise if `source` lacks over half of the images, masks or labels, which suggests a wrong path or mount."""
    built = [row for row in rows if row.outputs]
    masked = [row for row in built if row.has_mask]
    labeled = [row for row in built if row.label or row.group]
    without_image = [row.id for row in built if row.id not in entries_by_id or entries_by_id[row.id].image.is_missing]
    without_mask = [row.id for row in masked if row.id in entries_by_id and _is_mask_missing(entries_by_id[row.id])]
    without_label = [row.id for row in labeled if row.id in entries_by_id and _is_label_missing(entries_by_id[row.id])]
    replaced = [row.id for row in built if has_moved and IMAGE_ROLE in changes.get(row.id, ())]
    for ids, total_count, description in (
        (without_image, len(built), "images are missing from"),
        (without_mask, len(masked), "masks are missing from"),
        (without_label, len(labeled), "labels and groups are missing from"),
        (without_image + replaced, len(built), "images are missing or different in"),
    ):
        if len(ids) > max(total_count / 2, 0 if has_moved else 1):
            raise DermprepError(
                f"{len(ids)} of the store's {total_count} {description} {source} ({format_truncated_list(ids, 3)}). "
                "Nothing was changed. Check that its disk is mounted. Build another dataset into another `store=`. "
                "If the change is intended, pass `accept_changes=True`."
            )


def _is_mask_missing(entry: Entry) -> bool:
    return not entry.has_unreadable_annotation and all(mask.is_missing for mask in entry.masks)


def _is_label_missing(entry: Entry) -> bool:
    return not (entry.label or entry.group or entry.table_error)


def _update_row(row: Row, entry: Entry, changed_roles: Collection[str], specs: Mapping[str, ArraySpec]) -> None:
    for role in changed_roles:
        invalidate_file(row, role, specs)
    if changed_roles or not row.roles:
        predictions = {role: state for role, state in row.files.items() if not is_source_role(role)}
        row.files = {role: row.files.get(role) or FileState() for role in entry.get_files()} | predictions
    row.removed = False
    row.path = "" if entry.path == row.id else entry.path
    if entry.table_error:  # it keeps its previous label, group and split
        return
    row.label = entry.label
    row.group = entry.group
    row.explicit_group_keys = entry.explicit_group_keys
    if entry.split:
        row.split = entry.split
        row.is_split_final = True


def _align_metadata(listing: Listing, rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return `listing.metadata` in the order of `rows`, with "" for a removed row."""
    if not listing.metadata:
        return {}
    entry_indices = {entry.id: index for index, entry in enumerate(listing.entries)}
    order = [entry_indices.get(row.id) for row in rows]
    return {name: ["" if i is None else values[i] for i in order] for name, values in listing.metadata.items()}


def _find_mask_errors(manifest: Manifest) -> dict[int, str]:
    """Validate each mask against the source's other masks, since a worker sees one file at a time."""
    masked = {index: row for index, row in enumerate(manifest.rows) if row.has_mask and MASK in row.outputs}
    value_counts = Counter(row.mask_values for row in manifest.rows if row.mask_values and MASK_ROLE in row.roles)
    if manifest.parameters.lesion:
        value_errors = _check_lesion_values(masked)
    else:
        value_errors = _check_single_class(masked, value_counts)
    return dict([*_check_conventions(masked), *value_errors, *_check_blank_images(manifest)])


def _check_conventions(masked: Mapping[int, Row]) -> RowErrors:
    """An ambiguous mask is read in the default way, which is valid only if the other masks follow the default."""
    polarities = Counter(row.mask_polarity for row in masked.values())
    orientations = Counter(row.mask_orientation for row in masked.values())
    has_dark_masks = polarities["dark"] > MAX_EXCEPTION_FRACTION * (polarities["dark"] + polarities[""])
    has_hollow_masks = polarities[HOLLOW] > MAX_EXCEPTION_FRACTION * len(masked)
    are_upright = orientations["stored"] < MAX_EXCEPTION_FRACTION * (orientations["stored"] + orientations["upright"])
    for index, row in masked.items():
        if row.mask_polarity == AMBIGUOUS and has_dark_masks:
            error = (
                "other masks here are dark on white, and this one does not show which part is lesion. "
                "Pass `lesion='dark'` or `lesion='bright'`."
            )
        elif row.mask_polarity == HOLLOW and has_hollow_masks:
            error = f"its mask {UNFILLED_CONTOUR_MESSAGE}"
        elif row.mask_orientation == AMBIGUOUS and not are_upright:
            error = (
                "its image has an EXIF orientation, and its mask fits about as well with or without it. "
                "Pass `mask_orientation='upright'` or `mask_orientation='stored'`."
            )
        else:
            continue
        yield index, error


def _check_single_class(masked: Mapping[int, Row], value_counts: Mapping[str, int]) -> RowErrors:
    """A two-valued mask was read as lesion and background. That is wrong if its value is one class of several."""
    counts = {frozenset(text.split(",")): count for text, count in value_counts.items()}
    class_values = _find_class_values(counts)
    class_mask_count = sum(
        count for values, count in counts.items() if values != _BINARY_VALUES and values <= class_values
    )
    # Beside class indices 255 usually means ignore, so binary masks must be far more common to be trusted.
    if counts.get(_BINARY_VALUES, 0) >= class_mask_count * (3 if class_values & _CLASS_INDICES else 1):
        counts.pop(_BINARY_VALUES, None)
    invalid = {values for values in counts if len(values) == 2 and values <= class_values}
    classes = format_truncated_list(sorted(class_values, key=lambda value: (len(value), value)), 8)
    for index, row in masked.items() if invalid else ():
        if frozenset(row.mask_values.split(",")) in invalid:
            yield index, f"this source's masks have several classes ({classes}). {SEVERAL_CLASSES_ADVICE}"


def _find_class_values(counts: Mapping[frozenset[str], int]) -> frozenset[str]:
    """Return the values that the masks use as classes. 0/1, 0/255 and red on black may be encodings of one class."""
    class_values = frozenset[str]().union(*(values for values in counts if len(values) > 2))
    binary = {values: count for values, count in counts.items() if len(values) == 2}
    indexed = [values for values in binary if "0" in values and values & _CLASS_INDICES]
    colored = [values for values in binary if not all(map(_BLACK_OR_WHITE_PATTERN.fullmatch, values))]
    if len(indexed) > 1:
        class_values = class_values.union(*indexed)
    if len(colored) == len(binary) and sum(binary[values] > 1 for values in colored) > 1:
        class_values = class_values.union(*colored)
    return class_values


def _check_lesion_values(masked: Mapping[int, Row]) -> RowErrors:
    """A mask with none of the `lesion` values is empty if it has other classes, and an error in another encoding."""
    without_lesion = {index: row for index, row in masked.items() if row.mask_polarity == NO_LESION_VALUE}
    if not without_lesion:
        return
    value_lists = {row.mask_values for index, row in masked.items() if index not in without_lesion}
    known_values = {value for text in value_lists if "," in text for value in text.split(",")}
    for index, row in without_lesion.items():
        values = row.mask_values.split(",")
        if not known_values or any(map(_BLACK_OR_WHITE_PATTERN.fullmatch, set(values) - known_values)):
            yield index, f"its mask has none of the values in `lesion=`. It has {format_truncated_list(values, 6)}."


def _check_blank_images(manifest: Manifest) -> RowErrors:
    """An all-black file that is named after another image is an empty mask that no rule paired."""
    black = bytes.fromhex(compute_digest(bytes(3 * manifest.parameters.size**2)))
    rows = {index: row for index, row in enumerate(manifest.rows) if black in row.packed_digests and not row.has_mask}
    blank = {index: row for index, row in rows.items() if row.output_digests.get(RGB) == black.hex()}
    if not blank:
        return
    others = (row for index, row in enumerate(manifest.rows) if index not in blank and not row.removed)
    ids_by_stem = {row.id.rpartition("/")[2]: row.id for row in others}
    for index, row in blank.items():
        stem = row.id.rpartition("/")[2]
        prefixes = [stem[: separator.start()] for separator in re.finditer(r"[_ .-]|$", stem)]
        if original := next(filter(None, map(ids_by_stem.get, prefixes)), None):
            yield index, f"it is all black and named after {original}. Move it among the masks, or remove it."
