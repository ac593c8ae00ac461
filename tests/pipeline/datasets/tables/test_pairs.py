"""The pairs from an audit of two stores."""

import pytest

from dermprep.pipeline import plan
from tests.helpers import write_file
from tests.pipeline.datasets.helpers import write_placeholder_images


@pytest.fixture
def group_keys():
    write_placeholder_images(3)
    write_file("pairs.csv", "a,b,store_a,store_b\nim000,im001,/x/first.zarr,/x/second.zarr\n")
    plans = {name: plan("folder", "data", f"{name}.zarr", pairs="pairs.csv") for name in ("first", "second")}
    return {(name, row.id): row.group_keys for name, planned in plans.items() for row in planned.rows if row.group_keys}


def test_pair_groups_only_its_own_image_in_each_store(group_keys):
    assert list(group_keys) == [("first", "im000"), ("second", "im001")]


def test_pair_has_one_key_in_both_stores(group_keys):
    assert group_keys["first", "im000"] == group_keys["second", "im001"]
