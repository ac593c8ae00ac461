"""A build that keeps the pairs of an audit's ``pairs.csv`` in one split."""

import pytest

from dermprep.pipeline import DermprepError
from tests.helpers import read_splits, write_file


@pytest.fixture
def build_with_pairs(build_store, source_directory):
    def build_with_pairs(delimiter=","):
        pairs = [f"lesion_{index:04},lesion_{index + 10:04},s,s" for index in range(10)]
        lines = ["a,b,store_a,store_b", *pairs, "lesion_0000,lesion_0001,s,t"]
        write_file("pairs.csv", "\n".join(lines).replace(",", delimiter))
        return build_store(pairs="pairs.csv", outputs="rgb")

    return build_with_pairs


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_each_pair_is_one_group_in_one_split(build_with_pairs, delimiter):
    assert len({row.group for row in build_with_pairs(delimiter).plan.rows}) == 10
    splits = list(read_splits("store.zarr").values())
    assert splits[:10] == splits[10:]


def test_unchanged_pairs_build_nothing(build_with_pairs, build_store):
    build_with_pairs()
    assert build_store().built == 0


def test_recorded_pairs_file_without_a_matching_pair_raises(build_with_pairs, build_store):
    build_with_pairs()
    write_file("pairs.csv", "a,b\nx,y")
    with pytest.raises(DermprepError, match="No pair in"):
        build_store()


def test_pairs_none_removes_the_groups(build_with_pairs, build_store):
    build_with_pairs()
    assert {row.group for row in build_store(pairs="none", accept_changes=True).plan.rows} == {""}
