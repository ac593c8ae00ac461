from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import DisjointSet

from dermprep.pipeline.grouping import allocate_groups, assign_group_folds, find_connected_components


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19))))
def test_connected_components_match_scipy(links):
    disjoint_set = DisjointSet(range(20))
    for link in links:
        disjoint_set.merge(*link)
    assert find_connected_components(range(20), links) == sorted(map(sorted, disjoint_set.subsets()))


def test_connected_components_ignore_unknown_link_members():
    assert find_connected_components("ab", ["ax", "xb"]) == [["a"], ["b"]]


def test_allocate_groups_leaves_no_split_empty():
    fractions = {"train": 0.98, "validation": 0.01, "test": 0.01}
    assert sorted(allocate_groups([1, 1, 1], fractions)) == sorted(fractions)


def test_allocate_groups_counts_existing_images():
    assert allocate_groups([1, 1], {"a": 0.5, "b": 0.5}, ["a", "a"]) == ["b", "b"]


@given(st.lists(st.tuples(st.integers(1, 6), st.text(max_size=2))), st.integers(2, 7))
def test_group_folds_equal_allocation_with_equal_fractions(sizes_and_keys, fold_count):
    """Released runs resume with the folds that `allocate_groups` gives for groups sorted by size and key."""
    groups = [[(index, member) for member in range(size)] for index, (size, _) in enumerate(sizes_and_keys)]
    keys = [key for _, key in sizes_and_keys]
    sorted_groups = sorted(groups, key=lambda group: (-len(group), keys[group[0][0]]))
    folds = allocate_groups(list(map(len, sorted_groups)), dict.fromkeys(range(fold_count), 1 / fold_count))
    expected = {item: fold for group, fold in zip(sorted_groups, folds, strict=True) for item in group}
    assert assign_group_folds(groups, fold_count, keys) == expected


def test_group_folds_distribute_each_stratum_evenly():
    strata = [1, 0, 0] * 6
    folds = assign_group_folds([[index] for index in range(18)], 3, list(range(18)), strata)
    assert Counter(fold for index, fold in folds.items() if strata[index]) == {0: 2, 1: 2, 2: 2}
