import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dermprep.pipeline.store import rows as rows_module
from dermprep.pipeline.store.rows import FileState, Row, decode_row_groups, encode_row_groups

DIGESTS = st.sampled_from(["0123456789abcdef", "f" * 16])
STORED_COLUMNS = (
    "id split settled label group ties path height width has_mask shade drawn_on sketch stale failure final left_out "
    "removed roles file_digests signatures outputs digests faults mask_values crop is_mask_accepted"
)


@st.composite
def generate_row(draw):
    row = Row(draw(st.text(max_size=3)), split=draw(st.sampled_from(["train", "test"])), height=draw(st.integers(0, 2)))
    row.output_digests = draw(st.dictionaries(st.sampled_from(["rgb", "sa", "mask"]), DIGESTS))
    states = st.builds(FileState, DIGESTS | st.just(""), DIGESTS | st.just(""))
    row.files = draw(st.dictionaries(st.sampled_from(["mask_file", "image_file"]), states))
    row.errors = draw(st.dictionaries(st.just("features"), st.text(max_size=3)))
    return row


@given(st.lists(generate_row(), max_size=12, unique_by=lambda row: row.id))
def test_row_groups_round_trip(rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_module, "ROW_GROUP_SIZE", 5)
        assert decode_row_groups(list(encode_row_groups(rows))) == rows


def test_encoded_columns_have_the_released_keys():
    (row_group,) = encode_row_groups([Row("a")])
    assert " ".join(json.loads(bytes(row_group))) == STORED_COLUMNS


def test_output_digests_are_read_only():
    with pytest.raises(TypeError):
        Row("a").output_digests["rgb"] = "f" * 16
