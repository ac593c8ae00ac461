"""Seeded, patient-level splits: groups and duplicates stay in one split, and new images move no existing image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from dermprep.pipeline.datasets.pairing import MASK_ROLE
from dermprep.pipeline.grouping import allocate_groups, find_connected_components
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.outputs.registry import MASK, RGB
from dermprep.pipeline.store.manifest import Manifest
from dermprep.pipeline.store.rows import Row

MAX_INCREMENTAL_ROW_COUNT = 1024  # with more changed rows, a full duplicate search is as fast


def assign_splits(
    manifest: Manifest, row_indices: Iterable[int], fractions: Mapping[str, float], finalize: bool
) -> None:
    """Assign a split to each of `row_indices` whose split is not final.

    Parameters
    ----------
    manifest
        Its rows are updated in place.
    row_indices
        The rows for which the source gives no split.
    fractions
        The target fraction of each split.
    finalize
        Make the splits of the ready rows final. Their duplicates are known only once they have been built.
    """
    rows = manifest.rows
    assignable = set(row_indices)
    links = manifest.get_linked_rows()
    links_by_row = defaultdict(list)
    for link_index, link in enumerate(links):
        for index in link:
            links_by_row[index].append(link_index)
    for index in assignable:
        rows[index].exclusion_reason = ""
    candidates = (i for i, row in enumerate(rows) if not row.removed and (i in links_by_row or not row.is_split_final))
    new_components = []
    for component in find_connected_components(candidates, links):
        source_splits = {i: rows[i].split for i in component if i not in assignable and rows[i].split in fractions}
        members = [i for i in component if i in assignable]
        if source_splits or any(rows[i].is_split_final for i in members):
            _propagate_splits(rows, members, source_splits, links_by_row)
        elif members:
            new_components.append([rows[i] for i in members])
    new_ids = {row.id for component in new_components for row in component}
    assigned_rows = [rows[i] for i in assignable if rows[i].id not in new_ids and not rows[i].exclusion_reason]
    _allocate_components(new_components, assigned_rows, fractions, manifest.parameters.seed)
    if finalize:
        ready_flags = manifest.get_ready_flags()
        for index in assignable:
            rows[index].is_split_final |= ready_flags[index]


def find_duplicates(rows: Sequence[Row], row_indices: Iterable[int] | None = None) -> list[list[int]]:
    """Return the sets of rows with equal pixels or similar perceptual hashes, among `row_indices` or all `rows`."""
    from dermprep.pipeline.images.perceptual_hash import find_similar_pairs

    indices_by_digest: dict[str, list[int]] = defaultdict(list)
    for index in range(len(rows)) if row_indices is None else row_indices:
        if RGB in rows[index].outputs:
            indices_by_digest[rows[index].get_digest(RGB)].append(index)
    exact_sets = list(indices_by_digest.values())
    hashes = [rows[members[0]].perceptual_hash for members in exact_sets]
    similar_pairs = [(exact_sets[a][0], exact_sets[b][0]) for a, b in find_similar_pairs(hashes)]
    return _merge_links([*exact_sets, *similar_pairs])


def update_duplicates(rows: Sequence[Row], previous_sets: list[list[int]], changed: Set[int]) -> list[list[int]]:
    """Return `find_duplicates(rows)`, given its result `previous_sets` from before the rows `changed` changed."""
    from dermprep.pipeline.images.perceptual_hash import find_color_neighbors

    if len(changed) > MAX_INCREMENTAL_ROW_COUNT:
        return find_duplicates(rows)
    built = [index for index, row in enumerate(rows) if RGB in row.outputs]
    neighbors = find_color_neighbors(
        [rows[i].perceptual_hash for i in built], [rows[i].perceptual_hash for i in built if i in changed]
    )
    affected = {index for members in previous_sets if not changed.isdisjoint(members) for index in members}
    unchanged_sets = [members for members in previous_sets if changed.isdisjoint(members)]
    return _merge_links([*unchanged_sets, *find_duplicates(rows, affected.union(built[i] for i in neighbors))])


def find_cross_split_groups(manifest: Manifest) -> list[list[str]]:
    """List the groups and sets of duplicates that span several of the source's splits."""
    return _format_links(manifest, manifest.get_linked_rows(), cross_split=True)


def find_same_split_duplicates(manifest: Manifest) -> list[list[str]]:
    """List the sets of duplicates within one split. They do not leak, but are counted more than once."""
    return _format_links(manifest, manifest.duplicates, cross_split=False)


def _allocate_components(
    components: list[list[Row]], assigned_rows: list[Row], fractions: Mapping[str, float], seed: int
) -> None:
    """Assign one split to each component. Images with and without masks are balanced separately."""
    for has_mask in (True, False):
        stratum = [component for component in components if any(map(_has_mask, component)) == has_mask]
        if not stratum:
            continue
        stratum.sort(key=lambda rows: (-len(rows), rows[0].label, compute_value_digest(seed, rows[0].id)))
        sizes = [sum(_has_mask(row) == has_mask for row in component) for component in stratum]
        splits = allocate_groups(sizes, fractions, [row.split for row in assigned_rows if _has_mask(row) == has_mask])
        for component, split in zip(stratum, splits, strict=True):
            for row in component:
                row.split = split


def _has_mask(row: Row) -> bool:
    """Until a row is built, its mask file stands for its mask."""
    return row.has_mask if MASK in row.outputs or row.failure else MASK_ROLE in row.roles


def _propagate_splits(
    rows: list[Row], members: list[int], assigned_splits: dict[int, str], links_by_row: dict[int, list[int]]
) -> None:
    """Give each of `members` the split of the rows linked to it. A row that is linked to two splits is excluded."""
    link_splits: dict[int, dict[str, str]] = defaultdict(dict)  # for each link, its splits and one image id in each

    def record_split(index: int, split: str) -> None:
        assigned_splits[index] = split
        for link_index in links_by_row[index]:
            link_splits[link_index].setdefault(split, rows[index].id)

    for index, split in assigned_splits.items():
        record_split(index, split)
    pending = sorted(members, key=lambda index: not rows[index].is_split_final)
    while pending:
        deferred = []
        for index in pending:
            row = rows[index]
            splits = {split: image_id for link in links_by_row[index] for split, image_id in link_splits[link].items()}
            if row.is_split_final:
                splits.setdefault(row.split, "itself")
            if not splits:
                deferred.append(index)
                continue
            row.split = row.split if row.is_split_final else min(splits)
            if len(splits) == 1:
                record_split(index, row.split)
            else:
                conflict = " and ".join(f"{image_id} ({split})" for split, image_id in splits.items())
                row.exclusion_reason = (
                    f"excluded: as a duplicate or by its group it would join {conflict}. "
                    "Remove it, or build into a new `store=` to reassign all splits."
                )
        if len(deferred) == len(pending):  # these are linked only to excluded rows
            index = deferred.pop(0)
            rows[index].split = min(assigned_splits.values())
            record_split(index, rows[index].split)
        pending = deferred


def _merge_links(links: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the connected components of `links` that have several rows."""
    return find_connected_components(sorted({index for link in links if len(link) > 1 for index in link}), links)


def _format_links(manifest: Manifest, links: list[list[int]], cross_split: bool) -> list[list[str]]:
    """Return "id (split)" for the ready rows of each link that spans several splits, or of each that does not."""
    required_outputs = manifest.required_outputs
    row_sets = ([manifest.rows[i] for i in link if manifest.rows[i].is_ready(required_outputs)] for link in links)
    selected = (rows for rows in row_sets if len(rows) > 1 and (len({row.split for row in rows}) > 1) == cross_split)
    descriptions = (tuple(f"{row.id} ({row.split})" for row in rows) for rows in selected)
    return [list(names) for names in dict.fromkeys(descriptions)]  # a patient and their only lesion count once
