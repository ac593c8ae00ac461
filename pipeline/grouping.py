"""Groups of images that must stay together: finding them, and assigning them to splits and folds."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence


def find_connected_components[Item: Hashable](
    items: Iterable[Item], links: Iterable[Sequence[Item]]
) -> list[list[Item]]:
    """Partition `items` so that the members of each of `links` are in one component.

    The components and their members keep the order of `items`. Members of `links` that are not in `items` are ignored.

    Examples
    --------
    >>> find_connected_components("abcd", ["ac", "cd"])
    [['a', 'c', 'd'], ['b']]
    """
    # Union-find with path halving. Importing SciPy's `DisjointSet` would add 0.33 s to every build.
    parents = {item: item for item in items}

    def find_root(item: Item) -> Item:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for link in links:
        members = [item for item in link if item in parents]
        for item in members[1:]:
            parents[find_root(item)] = find_root(members[0])
    components = defaultdict(list)
    for item in parents:
        components[find_root(item)].append(item)
    return list(components.values())


def allocate_groups[Split: Hashable](
    group_sizes: Sequence[int], fractions: Mapping[Split, float], existing_splits: Iterable[Split] = ()
) -> list[Split]:
    """Return a split for each group: the one furthest below its fraction. No split stays empty if groups suffice.

    Parameters
    ----------
    group_sizes
        The image count of each group, in the order of assignment.
    fractions
        The target fraction of the images, by split.
    existing_splits
        The split of each image that is already assigned.

    Examples
    --------
    >>> allocate_groups([3, 1, 1, 1], {"first": 0.5, "second": 0.5})
    ['first', 'second', 'second', 'second']
    """
    image_counts = Counter(existing_splits)
    splits = []
    for index, size in enumerate(group_sizes):
        total = image_counts.total() + size
        empty_splits = [split for split in fractions if not image_counts[split]]
        candidates = empty_splits if len(group_sizes) - index <= len(empty_splits) else list(fractions)
        splits.append(max(candidates, key=lambda split: fractions[split] * total - image_counts[split]))
        image_counts[splits[-1]] += size
    return splits


def assign_group_folds[Item: Hashable](
    groups: Sequence[Sequence[Item]],
    fold_count: int,
    shuffle_keys: Sequence[str] | Sequence[float],
    strata: Sequence[float] | None = None,
) -> dict[Item, int]:
    """Return the fold index of each item, for cross-validation in which no group spans two folds.

    Groups are taken by descending stratum, then by descending size, and each joins the fold with the fewest items.
    An interrupted `train` computes its folds again when it resumes, so the result must not change between releases.

    Parameters
    ----------
    groups
        The items of each group.
    fold_count
        The number of folds. With fewer groups than folds, the last folds are empty.
    shuffle_keys
        A pseudorandom key for each group, which orders the groups of equal stratum and size.
    strata
        The stratum of each group. Groups of equal size are distributed evenly within each stratum.

    Examples
    --------
    >>> assign_group_folds(["a", "bc", "d"], 2, shuffle_keys=[0.7, 0.1, 0.4])
    {'b': 0, 'c': 0, 'd': 1, 'a': 1}
    """
    # scikit-learn's `StratifiedGroupKFold` takes 1.1 s to import. It then takes 0.1 s for 206 groups and 1.2 s for
    # 2750, where this takes 0.2 and 3 ms, and `classify` splits 61 times.
    sort_keys = [
        (-strata[index] if strata else 0, -len(group), shuffle_key, index)
        for index, (group, shuffle_key) in enumerate(zip(groups, shuffle_keys, strict=True))
    ]
    fold_sizes = [(0, fold_index) for fold_index in range(fold_count)]  # a min-heap
    fold_indices = {}
    for *_, index in sorted(sort_keys):
        size, fold_index = fold_sizes[0]
        heapq.heapreplace(fold_sizes, (size + len(groups[index]), fold_index))
        for item in groups[index]:
            fold_indices[item] = fold_index
    return fold_indices
