"""Reading the `pairs.csv` of an audit as groups, so that the two images of a pair stay in one split."""

import posixpath
from collections.abc import Iterator

from dermprep.pipeline.datasets.groups import get_group_key
from dermprep.pipeline.datasets.pairing import Entry, Listing
from dermprep.pipeline.datasets.spec import NONE
from dermprep.pipeline.datasets.tables.parsing import Line, read_sheets
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.grouping import find_connected_components
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.source_files import locate_file, normalize_file_name

_NAMESPACE = "pair"
_ImageKey = tuple[str, str]  # the name of its store, and its id


def group_audit_pairs(listing: Listing, location: str, store_name: str) -> None:
    """Give each cluster of the pairs at `location` one group key. `store_name` is the last part of the store's path.

    A cluster that spans stores has the same key in each, so that `train` and `evaluate` keep it in one split.
    """
    entries = {entry.id: entry for entry in listing.entries}
    ids_by_variant = _index_id_variants(list(entries))
    pairs = list(_read_pairs(location))
    store_names = {store for pair in pairs for store, _ in pair}
    # A file that does not name this store, such as one for a store that is being rebuilt, is matched by id alone.
    local_names = {store_name} if store_name in store_names and len(store_names) > 1 else store_names
    if len(local_names) > 1:
        pairs = [(a, b) for a, b in pairs if a[0] == b[0]]

    def find_entry(image: _ImageKey) -> Entry | None:
        return entries[ids_by_variant[image[1]]] if image[0] in local_names and image[1] in ids_by_variant else None

    applicable = [
        (a, b) for a, b in pairs if a[0] != b[0] or a[0] not in local_names or (find_entry(a) and find_entry(b))
    ]
    local_count = sum(any(map(find_entry, pair)) for pair in applicable)
    if pairs and not local_count and store_name not in store_names:
        raise DermprepError(
            f"No pair in {location} is of these images. Its ids are like "
            f"{format_truncated_list([name for _, name in pairs[0]])}, and theirs like "
            f"{format_truncated_list(list(entries), 2)}. Pass another `pairs=`, or `pairs={NONE!r}`."
        )
    for cluster in find_connected_components(sorted({image for pair in applicable for image in pair}), applicable):
        members = sorted(filter(None, map(find_entry, cluster)), key=lambda entry: entry.id)
        spans_stores = len({store for store, _ in cluster}) > 1
        key = get_group_key(
            _NAMESPACE, compute_value_digest(cluster if spans_stores else [entry.id for entry in members])
        )
        for entry in members:
            entry.explicit_group_keys = (*entry.group_keys, key)
            entry.group = entry.group or members[0].id
    listing.notes.append(f"Pairs {posixpath.basename(location)}: {local_count} of {len(pairs)} group these images.")


def _index_id_variants(ids: list[str]) -> dict[str, str]:
    """Map each form that an id may have in a CSV file to that id. A spreadsheet drops a number's leading zeros."""
    numbers = [name for name in ids if name.isdecimal()]
    shortened = {str(int(name)): name for name in numbers}
    if len(shortened) < len(numbers):
        shortened = {}
    return shortened | {f"'{name}": name for name in ids} | {name: name for name in ids}


def _read_pairs(location: str) -> Iterator[tuple[_ImageKey, _ImageKey]]:
    file = locate_file(location, posixpath.basename(location))
    if file.is_missing:
        raise DermprepError(f"The pairs file {location} does not exist. Pass another `pairs=`, or `pairs={NONE!r}`.")
    for lines in (parse for sheet in read_sheets(file) for parse in sheet.parses):
        headers = ([cell.lower() for cell in line.cells] for line in lines)
        if header := next((cells for cells in headers if "a" in cells and "b" in cells), None):
            rows = (_parse_row(header, line, file.name) for line in lines)
            return ((_get_image_key(row, "a"), _get_image_key(row, "b")) for row in rows)
    raise DermprepError(f"{file.name} has no columns a and b. Set `pairs=` to the pairs.csv of `dermprep audit`.")


def _parse_row(header: list[str], line: Line, file_name: str) -> dict[str, str]:
    row = dict(zip(header, map(normalize_file_name, line.cells), strict=False))
    if line.has_open_quote or not (row.get("a") and row.get("b")):
        reason = "a quote that is not closed" if line.has_open_quote else "no id under a or b"
        raise DermprepError(f"Line {line.number} of {file_name} has {reason}. Correct or delete it.")
    return row


def _get_image_key(row: dict[str, str], column: str) -> _ImageKey:
    return posixpath.basename(row.get(f"store_{column}", "")), row[column]
